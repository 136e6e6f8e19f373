//! A layer and a callback of the host's own.

use nnscript_core::nn::initializers::{Ones, RandomNormal};
use nnscript_core::nn::{Builder, Definition, Forward, Weight};
use nnscript_core::prelude::*;
use nnscript_core::train::{Callback, Event, Progress};

/// `sin(x @ frequencies) * amplitudes`. Its forward pass is recorded, so the layer needs no
/// gradient code, is fused like any other, and can be saved.
struct Waves {
    count: usize,
}

impl Definition for Waves {
    fn build(&self, layer: &mut Builder) -> Result<Forward, Error> {
        let frequencies = Weight::new("frequencies", [layer.size_of(-1)?, self.count]);
        let frequencies =
            layer.add_weight(frequencies.initializer(RandomNormal::new().stddev(3.0)))?;
        let amplitudes =
            layer.add_weight(Weight::new("amplitudes", [self.count]).initializer(Ones::new()))?;
        Ok(Box::new(move |call| {
            let phases = call.inputs()[0].matmul(&frequencies.value()?)?;
            Ok(vec![phases.sin()?.mul(amplitudes.value()?)?])
        }))
    }
}

/// Stops the fit once the loss is low enough, and remembers when that was.
struct GoodEnough {
    loss: f64,
    reached_after: Option<usize>,
}

impl Callback for GoodEnough {
    fn on(&mut self, event: Event, progress: &mut Progress) -> Result<(), Error> {
        if event == Event::EpochEnd
            && progress
                .logs()?
                .get("loss")
                .is_some_and(|loss| loss < self.loss)
        {
            self.reached_after = Some(progress.epoch() + 1);
            progress.stop();
        }
        Ok(())
    }
}

fn main() -> Result<(), Error> {
    let engine = Engine::cpu();
    let x = engine
        .linspace(-2.0, 2.0, 256, DType::F32)?
        .expand_dims(1)?;
    let y = x.mul(4)?.sin()?.sub(x.mul(1.5)?.sin()?)?;

    let model = Model::sequential(&engine, [1])
        .add(Layer::custom(Waves { count: 16 }).named("waves"))
        .add(Dense::new(1))
        .build()?;
    println!("{}", model.summary()?);
    model.compile(Adam::new().learning_rate(0.02), Loss::MeanSquaredError, [])?;

    let mut good_enough = GoodEnough {
        loss: 1e-3,
        reached_after: None,
    };
    model.fit(&x, &y, Fit::epochs(200).callback(&mut good_enough))?;
    let epochs = good_enough.reached_after.expect("200 epochs are plenty");
    println!(
        "the loss fell below {} after {epochs} epochs",
        good_enough.loss
    );
    Ok(())
}

#[test]
fn it_runs() -> Result<(), Error> {
    main()
}
