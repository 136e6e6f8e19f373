//! The mistakes that would let a model train on nonsense without a word.

use alloc::{collections::BTreeSet, format, string::String, vec::Vec};

use super::{Batch, Compiled, Data, Progress, feed::Feed, targets::classes};
use crate::{DType, Engine, Result, Shape, Spec, Tensor, Variable, nn::Model};

/// Each target's class, whether it is one-hot, an id, or a yes or no.
pub(super) fn class_ids(targets: &Tensor, output: Shape) -> Result<Tensor> {
    match targets.shape().last() {
        Some(1) if targets.rank() > 1 => targets.squeeze_axis(-1)?.round(),
        Some(_) if targets.rank() == output.rank().max(2) => targets.argmax(-1),
        _ => targets.round(),
    }
}

/// Checks data that is all there, before any step has changed the model. Other data is checked as it arrives.
pub(super) fn rows(model: &Model, data: &Data) -> Result<()> {
    data.as_rows().map_or(Ok(()), |rows| batch(model, &rows.whole))
}

/// [`rows`] for `predict`, which has no use for targets.
pub(super) fn inputs(data: &Data) -> Result<()> {
    data.as_rows().map_or(Ok(()), |rows| Batch::new(&rows.whole.inputs, &[]).check_finite())
}

/// Refuses NaN, and labels that the loss cannot mean. The model must have been planned for these shapes.
pub(super) fn batch(model: &Model, batch: &Batch) -> Result<()> {
    batch.check_finite()?;
    if batch.targets.is_empty() {
        return Ok(());
    }
    let (compiled, outputs) = (model.require_compiled()?, model.outputs());
    for (output, target) in compiled.pairs(batch.targets.len())? {
        let (y, classes) = (&batch.targets[target], classes(outputs[output].shape()));
        let Some(loss) =
            compiled.objectives[output].loss.as_ref().filter(|loss| loss.classifies() && y.size() > 0)
        else {
            continue;
        };
        let (mut lowest, mut highest) = (f32::INFINITY, f32::NEG_INFINITY);
        y.for_each_value(|label| (lowest, highest) = (lowest.min(label as f32), highest.max(label as f32)))?;
        if loss.is_sparse() {
            ensure!(lowest >= 0.0 && highest < classes as f32, Argument,
                "{} is not a class id for {classes} classes: the labels run from {lowest} to {highest}", if lowest < 0.0 { lowest } else { highest };
                "class ids count from 0, and the last layer needs a unit for each");
        } else {
            ensure!(lowest >= 0.0 && (highest <= 1.0 || !loss.is_binary()), Argument,
                "{} needs targets from 0 to 1, but they run from {lowest} to {highest}", loss.name();
                "scale them, or for class ids use \"sparse_categorical_crossentropy\"");
        }
    }
    Ok(())
}

/// A warning if the held-out tail has classes that the rows before it lack.
pub(super) fn unseen_classes(compiled: &Compiled, held_out: &Data) -> Result<Option<String>> {
    let Some(rows) = held_out.as_rows().filter(|rows| rows.windows.is_none()) else { return Ok(None) };
    for (output, target) in compiled.pairs(rows.whole.targets.len())? {
        let y = &rows.whole.targets[target];
        let width = match (&compiled.objectives[output].loss, &*y.shape()) {
            (Some(loss), [_] | [_, 1]) if loss.is_sparse() || loss.is_binary() => 1,
            (Some(loss), &[_, width @ (2..)])
                if loss.classifies() && !loss.is_sparse() && !loss.is_binary() =>
            {
                width
            }
            _ => continue,
        };
        // Read on the host, so that the check makes no tensor that grows with the rows.
        let (mut seen, mut unseen) = (BTreeSet::new(), BTreeSet::new());
        let (mut row, mut column, mut best) = (0, 0, (0, 0.0));
        y.for_each_value(|value| {
            if column == 0 || value > best.1 {
                best = (column, value);
            }
            column += 1;
            if column == width {
                let id = if width == 1 { value as usize } else { best.0 };
                if row < rows.samples.start {
                    seen.insert(id);
                } else if !seen.contains(&id) {
                    unseen.insert(id);
                }
                (row, column) = (row + 1, 0);
            }
        })?;
        if !unseen.is_empty() {
            return Ok(Some(format!(
                "validation_split holds out the last rows, and they have {} class(es) that training never sees, such as {:?}; shuffle the rows first",
                unseen.len(),
                unseen.iter().take(5).collect::<Vec<_>>()
            )));
        }
    }
    Ok(None)
}

/// A warning if batch statistics would be taken from one sample.
pub(super) fn lone_sample(model: &Model, feed: &Feed) -> Option<String> {
    feed.known_sizes().find(|&size| size == 1)?;
    let layer = model
        .flatten()
        .into_iter()
        .find(|layer| layer.class_name() == "BatchNormalization" && layer.trainable())?;
    Some(format!(
        "{} samples in batches of {} leave a batch of one, which spoils the statistics of BatchNormalization layer {:?}; change the batch size",
        feed.samples()?,
        feed.batch_size,
        layer.name()
    ))
}

/// Notes on the device the first step of an epoch whose loss is not finite.
pub(super) struct Divergence {
    /// The steps before that one.
    good_steps: Variable,
    has_diverged: Variable,
}

impl Divergence {
    /// Steps between looks, so that a device need not be waited for at each.
    pub const CHECK_EVERY: usize = 16;

    pub fn new(engine: &Engine) -> Self {
        let [good_steps, has_diverged] =
            [DType::I32, DType::Bool].map(|dtype| Variable::zeros(engine, Spec::scalar(dtype)));
        Self { good_steps, has_diverged }
    }

    /// For an epoch of which this many steps are done.
    pub fn reset(&self, good_steps: usize) -> Result<()> {
        self.good_steps.fill(good_steps as f64)
    }

    /// Inside a plan.
    pub fn watch(&self, loss: &Tensor) -> Result<()> {
        let has_diverged = loss.sub(loss)?.not_equal(0)?.maximum(self.has_diverged.value()?)?;
        self.has_diverged.assign(&has_diverged)?;
        self.good_steps.assign(&self.good_steps.value()?.add(has_diverged.equal(0.0)?)?)
    }

    pub fn check(&self, progress: &Progress) -> Result<()> {
        ensure!(self.has_diverged.value()?.item()? == 0.0, Diverged,
            "the loss became NaN or infinite at step {} of epoch {}", self.good_steps.value()?.item()? + 1.0, progress.epoch + 1;
            "lower the learning rate, scale the inputs, or give the optimizer a clipnorm");
        Ok(())
    }
}
