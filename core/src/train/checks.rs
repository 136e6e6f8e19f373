//! The mistakes that would let a model train on nonsense without a word.

use alloc::{collections::BTreeSet, format, string::String, vec::Vec};

use super::{
    Compiled, Data, Progress,
    feed::Feed,
    loss::{aligned, classes},
};
use crate::{DType, Engine, Result, Shape, Spec, Tensor, Variable, nn::Model};

/// Each target's class, whether it is one-hot, an id, or a yes or no.
pub(super) fn class_ids(targets: &Tensor, output: Shape) -> Result<Tensor> {
    match targets.shape().last() {
        Some(1) if targets.rank() > 1 => targets.squeeze_axis(-1)?.round(),
        Some(_) if targets.rank() == output.rank().max(2) => targets.argmax(-1),
        _ => targets.round(),
    }
}

/// Refuses labels that the loss cannot mean, before any step has changed the model.
pub(super) fn labels(model: &Model, compiled: &Compiled, data: &Data) -> Result<()> {
    let (Some(rows), outputs) = (data.as_rows(), model.outputs()) else { return Ok(()) };
    for (output, target) in compiled.pairs(rows.whole.targets.len())? {
        let (y, classes) = (&rows.whole.targets[target], classes(outputs[output].shape()));
        let Some(loss) =
            compiled.objectives[output].loss.as_ref().filter(|loss| loss.classifies() && y.size() > 0)
        else {
            continue;
        };
        let (lowest, highest) = (y.min()?.item()? as f32, y.max()?.item()? as f32);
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
        let ids = match &compiled.objectives[output].loss {
            Some(loss) if loss.is_sparse() || loss.is_binary() => {
                aligned(y, Shape::new(&y.shape()[..1])?).transpose()?
            }
            Some(loss) if loss.classifies() && y.rank() == 2 => Some(y.argmax(1)?),
            _ => None,
        };
        let Some(ids) = ids.map(|ids| ids.to_vec::<i32>()).transpose()? else { continue };
        let (mut unseen, (seen, tail)) = (BTreeSet::<i32>::new(), ids.split_at(rows.samples.start));
        unseen.extend(tail);
        seen.iter().for_each(|id| _ = unseen.remove(id));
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
