//! Runs one benchmark workload on candle and prints one JSON line: `candle-peer WORKLOAD EPOCHS
//! MODELS`. candle takes its number of threads from `RAYON_NUM_THREADS`.

mod models;

use std::error::Error;
use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor, Var, bail};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, loss};
use rand::prelude::*;

use models::Model;

const CPU: &Device = &Device::Cpu;

/// The data of `workloads.py`, with images channels first, the autoencoder's flat, and classes as
/// ids.
struct Data {
    x: Tensor,
    y: Tensor,
    train: usize,
    batch: usize,
}

fn make_data(workload: &str, rng: &mut SmallRng) -> Result<Data> {
    let (shape, train, batch): (&[usize], _, _) = match workload {
        "cnn" => (&[7680, 3, 32, 32], 6400, 128),
        "lstm" => (&[5000, 12, 205], 4000, 32),
        "mlp" => (&[25632, 256], 20505, 64),
        "autoencoder" => (&[320, 4800], 320, 32),
        "tiny" => (&[64, 8], 64, 32),
        _ => bail!("there is no workload {workload:?}"),
    };
    let row: usize = shape[1..].iter().product();
    let offset = |index: usize| {
        if workload == "cnn" {
            (index / row % 10) as f32 * 0.1 - 0.45
        } else {
            0.0
        }
    };
    let values = (0..shape[0] * row)
        .map(|index| rng.random::<f32>() * 2.0 - 1.0 + offset(index))
        .collect();
    let x = Tensor::from_vec(values, shape, CPU)?;
    let y = match workload {
        "cnn" => Tensor::from_iter((0..shape[0] as u32).map(|row| row % 10), CPU)?,
        "lstm" => x.narrow(2, 0, 1)?.contiguous()?,
        "autoencoder" => x.clone(),
        _ => x
            .narrow(1, 0, if workload == "mlp" { 6 } else { 3 })?
            .argmax(1)?,
    };
    Ok(Data { x, y, train, batch })
}

/// Takes one step down a loss.
type Step = Box<dyn FnMut(&Tensor) -> Result<()>>;

fn adam(weights: Vec<Var>) -> Result<Step> {
    let mut adam = AdamW::new(
        weights,
        ParamsAdamW {
            eps: 1e-7,
            weight_decay: 0.0,
            ..Default::default()
        },
    )?;
    Ok(Box::new(move |loss| adam.backward_step(loss)))
}

/// candle's SGD has no momentum.
fn nesterov(weights: Vec<Var>) -> Result<Step> {
    let mut velocities = weights
        .iter()
        .map(|weight| weight.zeros_like())
        .collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |loss| {
        let gradients = loss.backward()?;
        for (weight, velocity) in weights.iter().zip(&mut velocities) {
            let Some(gradient) = gradients.get(weight) else {
                bail!("a weight has no gradient")
            };
            let descent = (gradient.detach() * -0.1)?;
            *velocity = ((&*velocity * 0.9)? + &descent)?;
            weight.set(&weight.add(&((&*velocity * 0.9)? + descent)?)?)?;
        }
        Ok(())
    }))
}

/// The loss of a batch. A classifier also counts its hits, as the other programs do.
fn score(output: &Tensor, y: &Tensor) -> Result<Tensor> {
    if y.dtype() != DType::U32 {
        return loss::mse(output, y);
    }
    std::hint::black_box(output.argmax(1)?.eq(y)?.to_dtype(DType::F32)?.sum_all()?);
    loss::cross_entropy(output, y)
}

fn train(
    workload: &str,
    data: &Data,
    epochs: usize,
    rng: &mut SmallRng,
    on_epoch: &mut dyn FnMut(f32),
) -> Result<()> {
    let model = Model::new(workload)?;
    let mut step = if workload == "cnn" { nesterov } else { adam }(model.weights.clone())?;
    let mut order: Vec<u32> = (0..data.train as u32).collect();
    let count = data.x.dim(0)?;
    for _ in 0..epochs {
        order.shuffle(rng);
        let mut total = 0.0;
        for batch in order.chunks(data.batch) {
            let rows = Tensor::new(batch, CPU)?;
            let output = model.forward(&data.x.index_select(&rows, 0)?, true)?;
            let loss = score(&output, &data.y.index_select(&rows, 0)?)?;
            step(&loss)?;
            total += loss.to_scalar::<f32>()? * batch.len() as f32;
        }
        for start in (data.train..count).step_by(data.batch) {
            let rows = data.batch.min(count - start);
            score(
                &model.forward(&data.x.narrow(0, start, rows)?, false)?,
                &data.y.narrow(0, start, rows)?,
            )?;
        }
        on_epoch(total / data.train as f32);
    }
    Ok(())
}

fn peak_rss_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(
        status
            .split_once("VmHWM:")?
            .1
            .split_whitespace()
            .next()?
            .parse::<f64>()
            .ok()?
            / 1024.0,
    )
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [workload, epochs, models] = &arguments[..] else {
        return Err("usage: candle-peer WORKLOAD EPOCHS MODELS".into());
    };
    let (epochs, models): (usize, usize) = (epochs.parse()?, models.parse()?);
    let rng = &mut SmallRng::seed_from_u64(0);
    let data = (workload != "rebuild")
        .then(|| make_data(workload, rng))
        .transpose()?;

    let mut seconds = Vec::new();
    let mut final_loss = f32::NAN;
    let mut mark = Instant::now();
    let mut on_epoch = |loss| {
        seconds.push(
            std::mem::replace(&mut mark, Instant::now())
                .elapsed()
                .as_secs_f64(),
        );
        final_loss = loss;
    };
    match data {
        None => {
            let ones = Tensor::ones((100, 1000), DType::F32, CPU)?;
            for _ in 0..epochs {
                on_epoch((0..100).try_fold(0.0, |_, _| models::throwaway_layer(&ones))?);
            }
        }
        Some(data) if workload == "tiny" => {
            for _ in 0..epochs {
                let mut total = 0.0;
                for _ in 0..models {
                    train(workload, &data, 1, rng, &mut |loss| total += loss)?;
                }
                on_epoch(total / models as f32);
            }
        }
        Some(data) => train(workload, &data, epochs, rng, &mut on_epoch)?,
    }
    let report = serde_json::json!({
        "peer": "candle",
        "version": "0.11.1",
        "workload": workload,
        "epoch_s": seconds,
        "peak_rss_mb": peak_rss_mb(),
        "final_loss": final_loss,
    });
    println!("{report}");
    Ok(())
}
