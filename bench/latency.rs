//! The time to predict one row with a prepared model. latency.py runs this beside PyTorch.
//!
//! The arguments are the model's widths. It prints the first output, and then the microseconds of
//! each round.

use std::hint::black_box;
use std::time::Instant;

use nnscript_core::prelude::*;

const ROUNDS: usize = 15;
const CALLS: usize = 2000;

fn main() -> Result<(), Error> {
    let mut widths: Vec<usize> = std::env::args()
        .filter_map(|word| word.parse().ok())
        .collect();
    if widths.len() < 2 {
        widths = vec![16, 64, 64, 4];
    }
    let engine = Engine::cpu();
    let last = widths[widths.len() - 1];
    let hidden = widths[1..widths.len() - 1]
        .iter()
        .map(|&width| Dense::new(width).activation(Relu));
    let stack = hidden.fold(Model::sequential(&engine, [widths[0]]), |stack, layer| {
        stack.add(layer)
    });
    let model = stack.add(Dense::new(last).activation(Softmax)).build()?;
    // The same numbers as the peer's, so that the two outputs can be compared.
    let wave =
        |shape: &[usize]| engine.tensor_from_fn(shape, DType::F32, |at| (at as f64).sin() / 4.0);
    model.set_weights(
        &model
            .weights()
            .iter()
            .map(|weight| wave(&weight.shape()))
            .collect::<Result<Vec<_>, _>>()?,
    )?;

    let row = wave(&widths[..1])?.to_vec()?;
    let mut output = vec![0.0; last];
    let mut predictor = model.predictor([1, widths[0]])?;
    predictor.predict(&row, &mut output)?;
    println!("{}", output[0]);
    for _ in 0..ROUNDS {
        let started = Instant::now();
        for _ in 0..CALLS {
            predictor.predict(black_box(&row), black_box(&mut output))?;
        }
        println!("{}", started.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
    }
    Ok(())
}
