//! Learns on a Cortex-M4 which of its three axes an accelerometer is leaning on, a hundred times
//! over, and then takes the weights that desktop.rhai saved.

#![no_std]
#![no_main]

extern crate alloc;

mod board;

use alloc::{format, vec::Vec};
use core::mem::MaybeUninit;

use board::{HEAP, HEAP_BYTES};
use cortex_m_semihosting::{debug, hprintln};
use nnscript_core::{ErrorKind, prelude::*};
use panic_semihosting as _;
use safetensors::{Dtype, SafeTensors};

static FROM_THE_DESKTOP: &[u8] = include_bytes!("tilt.safetensors");

fn readings(engine: &Engine) -> Result<(Tensor, Tensor), Error> {
    let x = engine.random(
        [256, 3],
        Distribution::Normal {
            mean: 0.0,
            stddev: 1.0,
        },
    )?;
    let y = x.abs()?.argmax(1)?;
    Ok((x, y))
}

fn build(engine: &Engine) -> Result<Model, Error> {
    let model = Model::sequential(engine, [3])
        .add(Dense::new(16).activation(Relu))
        .add(Dense::new(3).activation(Softmax))
        .build()?;
    model.compile(
        Adam::new().learning_rate(0.03),
        Loss::SparseCategoricalCrossentropy,
        [Metric::Accuracy],
    )?;
    Ok(model)
}

/// On readings that the model has not seen.
fn accuracy(model: &Model) -> Result<f64, Error> {
    let (x, y) = readings(model.engine())?;
    Ok(model.evaluate(&x, &y)?.get("accuracy").unwrap_or_default())
}

fn train(engine: &Engine, epochs: usize) -> Result<f64, Error> {
    let model = build(engine)?;
    let (x, y) = readings(engine)?;
    model.fit(&x, &y, Fit::epochs(epochs))?;
    accuracy(&model)
}

/// A saved model is a safetensors file whose tensors have the weights' names, such as
/// `dense/kernel`.
fn load_weights(model: &Model, file: &[u8]) -> Result<(), Error> {
    let unreadable = |why| Error::new(ErrorKind::File, format!("cannot read the weights: {why}"));
    let file = SafeTensors::deserialize(file).map_err(unreadable)?;
    let read = |weight: &Variable| {
        let stored = file
            .tensor(&weight.name().unwrap_or_default())
            .map_err(unreadable)?;
        if stored.dtype() != Dtype::F32 {
            return Err(Error::new(
                ErrorKind::File,
                "the stored weights must be float32",
            ));
        }
        model
            .engine()
            .tensor_from_bytes(stored.shape(), DType::F32, stored.data())
    };
    model.set_weights(
        &model
            .weights()
            .iter()
            .map(read)
            .collect::<Result<Vec<_>, _>>()?,
    )
}

fn run() -> Result<(), Error> {
    let engine = Engine::cpu();
    let trained = train(&engine, 15)?;
    hprintln!("trained here: {:.1}% right", trained * 100.0);
    assert!(trained > 0.9);

    let before = HEAP.used();
    for _ in 0..100 {
        train(&engine, 1)?;
        assert_eq!(HEAP.used(), before);
    }
    hprintln!(
        "rebuilt and trained 100 times: the heap held {} bytes after each",
        before
    );

    let model = build(&engine)?;
    let untrained = accuracy(&model)?;
    load_weights(&model, FROM_THE_DESKTOP)?;
    let loaded = accuracy(&model)?;
    hprintln!(
        "with the desktop's weights: {:.1}% right, up from {:.1}%",
        loaded * 100.0,
        untrained * 100.0
    );
    assert!(untrained < 0.6 && loaded > 0.95);

    let too_large = engine
        .zeros([1000, 1000], DType::F32)
        .expect_err("4 MB cannot fit");
    assert_eq!(too_large.kind(), ErrorKind::OutOfMemory);
    Ok(())
}

#[cortex_m_rt::entry]
fn main() -> ! {
    static mut SPACE: [MaybeUninit<u8>; HEAP_BYTES] = [MaybeUninit::uninit(); HEAP_BYTES];
    HEAP.start(SPACE);
    run().unwrap();

    let (deepest, stack) = board::stack_bytes();
    hprintln!("flash: {} bytes", board::flash_bytes());
    hprintln!(
        "heap: at most {} bytes of {}, and {} left in use",
        HEAP.peak(),
        HEAP_BYTES,
        HEAP.used()
    );
    hprintln!("stack: at most {} bytes of {}", deepest, stack);
    assert!(HEAP.used() == 0 && deepest < stack);
    debug::exit(debug::EXIT_SUCCESS);
    loop {
        cortex_m::asm::wfi();
    }
}
