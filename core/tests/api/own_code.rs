//! A host's own steps and data.

use std::{cell::Cell, rc::Rc, sync::mpsc::channel};

use nnscript_core::{
    nn::{Constraint, Saved},
    train::{Backup, Batch, Batching, Event, Jit, Optimizer, Progress, Schedule},
};

use super::*;

/// Batches of 8, and a last one of 2.
fn batches(x: &Tensor, y: &Tensor) -> impl Iterator<Item = Result<(Tensor, Tensor)>> + use<> {
    let data = (x.clone(), y.clone());
    (0..50).step_by(8).map(move |start| {
        Ok((
            data.0.slice(0, start..start + 8)?,
            data.1.slice(0, start..start + 8)?,
        ))
    })
}

#[test]
fn an_iterator_of_unknown_length_trains_as_its_rows_do() -> Result<()> {
    let outcome = |is_iterator: bool, steps: Option<usize>| {
        let engine = Engine::cpu();
        let (x, y) = quadrants(&engine, 50)?;
        let model = classifier(&engine)?;
        let data = if is_iterator {
            Data::iterator(move || batches(&x, &y))
        } else {
            Data::new(&x, &y)?.batched(8, false)?
        };
        let options = Fit::epochs(3).validation_data(data.clone());
        let history =
            model.fit_data(&data, steps.into_iter().fold(options, Fit::steps_per_epoch))?;
        Ok::<_, Error>((
            history,
            numbers(&model.predict_data(&data, Batching::default())?)?,
        ))
    };
    for steps in [None, Some(3), Some(10)] {
        assert_eq!(outcome(true, steps)?, outcome(false, steps)?);
    }
    Ok(())
}

#[test]
fn a_stream_is_gone_through_once() -> Result<()> {
    let engine = Engine::cpu();
    let (x, y) = quadrants(&engine, 50)?;
    let (sender, receiver) = channel();
    batches(&x, &y).for_each(|batch| sender.send(batch).unwrap());
    drop(sender);

    let steps = Cell::new(0);
    let options = Fit::epochs(2).on(Event::EpochEnd, |progress| {
        steps.set(progress.steps());
        Ok(())
    });
    assert_fails(
        classifier(&engine)?.fit_data(&Data::stream(receiver), options),
        "only once",
    );
    assert_eq!(steps.get(), 7);
    Ok(())
}

/// Keeps the state after every batch and epoch.
#[derive(Default)]
struct Latest(Option<Saved>);

impl Backup for Latest {
    fn read(&mut self) -> Result<Option<Saved>> {
        Ok(self.0.clone())
    }

    fn is_due(&mut self, _: Event, _: &Progress) -> bool {
        true
    }

    fn write(&mut self, state: Saved) -> Result<()> {
        self.0 = Some(state);
        Ok(())
    }
}

#[test]
fn a_planned_step_over_an_iterator_resumes_to_the_same_bits() -> Result<()> {
    let attempt = |backup: &mut Latest, fails_at: usize| {
        let engine = Engine::cpu();
        let (x, y) = quadrants(&engine, 50)?;
        let model = classifier(&engine)?;
        let schedule = Schedule::custom(|step| 0.1 / step.add(1)?);
        let optimizer = Optimizer::from(Adam::new().learning_rate(schedule))
            .build(&engine, &model.trainable_weights())?;
        let accuracy = Metric::Accuracy.build(&engine)?;
        let trained = model.clone();
        let step = Jit::new(&engine, move |batch| {
            let loss = || {
                let outputs = trained.apply_in_mode(&batch[0], true)?;
                accuracy.update_state(&batch[1], &outputs, None)?;
                Loss::SparseCategoricalCrossentropy.compute(&batch[1], &outputs)
            };
            let (loss, gradients) = trained
                .engine()
                .value_and_grad(&trained.trainable_weights(), loss)?;
            optimizer.apply(&gradients)?;
            Ok(vec![loss])
        });

        let mut begun = 0;
        let options = Fit::epochs(3).backup(backup).on(Event::BatchBegin, |_| {
            begun += 1;
            if begun == fails_at {
                Err(Error::new(nnscript_core::ErrorKind::Device, "a bad node"))
            } else {
                Ok(())
            }
        });
        let history = step.fit(&Data::iterator(move || batches(&x, &y)), options)?;
        Ok::<_, Error>((history, numbers(&model.get_weights()?)?))
    };
    let expected = attempt(&mut Latest::default(), 0)?;
    assert_eq!(
        Vec::from_iter(expected.0.iter().map(|(name, _)| name)),
        ["loss", "accuracy"]
    );
    for fails_at in [2, 7, 8, 9, 21] {
        let mut backup = Latest::default();
        assert_fails(attempt(&mut backup, fails_at), "a bad node");
        assert_eq!(attempt(&mut backup, 0)?, expected, "after batch {fails_at}");
    }
    Ok(())
}

#[test]
fn a_planned_function_is_called_once_for_each_shape() -> Result<()> {
    let engine = Engine::cpu();
    let calls = Rc::new(Cell::new(0));
    let counter = calls.clone();
    let double = Jit::new(&engine, move |x| {
        counter.set(counter.get() + 1);
        Ok(vec![x[0].mul(2)?])
    });
    for len in [1, 2, 1, 2, 1] {
        assert_eq!(
            numbers(&double.apply(&[engine.ones([len], DType::F32)?])?)?,
            vec![2.0; len]
        );
    }
    assert_eq!(calls.get(), 2);
    drop(double);
    assert_eq!(engine.memory().bytes, 0);
    Ok(())
}

#[test]
fn named_inputs_of_wide_types_reach_a_constrained_layer() -> Result<()> {
    let engine = Engine::cpu();
    let count = engine.input_with([1], DType::F32, Some("count"), None)?;
    let size = engine.input_with([1], DType::F32, Some("size"), None)?;
    let dense = Dense::new(1)
        .use_bias(false)
        .kernel_constraint(Constraint::custom(|w| w.clip(2.0, 2.0)));
    let output = Layer::from(dense).apply(&count)?.add(&size)?;
    let model = Model::joining(&[count, size], &[output])?;
    model.compile(Sgd::new(), Loss::MeanSquaredError, [])?;

    let sizes = engine.tensor([2], &[0.5f64, 0.25])?;
    let batch = Batch::named(
        &[
            ("size", sizes.clone()),
            ("count", engine.tensor([2], &[1i64, 3])?),
        ],
        &[sizes],
    );
    model.train_on_batch(batch.clone(), &[])?;
    assert_eq!(
        numbers(&model.predict_data(&Data::rows(batch)?, Batching::default())?)?,
        [2.5, 6.25]
    );
    assert_fails(engine.tensor([1], &[1i64 << 40]), "int32");
    Ok(())
}
