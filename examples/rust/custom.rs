//! A layer and a callback of the host's own.

use nnscript_core::nn::initializers::{Ones, RandomNormal};
use nnscript_core::prelude::*;
use nnscript_core::train::{Callback, Event, Progress};

/// `sin(x @ frequencies) * amplitudes`. The closure runs once, when the layer first meets an input,
/// and what it asks for is recorded. So the layer needs no gradient code, is fused like any other,
/// and can be saved.
fn waves(engine: &Engine, count: usize) -> Layer {
    Layer::lambda(engine, move |inputs| {
        let x = &inputs[0];
        let weight =
            |first: Initializer, shape: &[usize]| Variable::new(&first.sample(x.engine(), shape)?);
        let frequencies = weight(
            RandomNormal::new().stddev(3.0).into(),
            &[x.shape()[1], count],
        )?;
        let amplitudes = weight(Ones::new().into(), &[count])?;
        Ok(vec![
            x.matmul(&frequencies.value()?)?
                .sin()?
                .mul(amplitudes.value()?)?,
        ])
    })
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
        .add(waves(&engine, 16).named("waves"))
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
