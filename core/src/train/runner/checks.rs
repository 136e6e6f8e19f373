//! Checks for data that would otherwise train or score silently and wrongly.

use crate::{Result, nn::Model, train::{data::{Batch, Data}, loss::targets::classes}};

/// Checks data that is all there, before any step has changed the model. Other data is checked as it arrives.
pub(crate) fn rows(model: &Model, data: &Data) -> Result<()> {
    data.as_rows().map_or(Ok(()), |rows| batch(model, &rows.whole))
}

/// [`rows`] for `predict`, which has no use for targets.
pub(crate) fn inputs(data: &Data) -> Result<()> {
    data.as_rows().map_or(Ok(()), |rows| Batch::new(&rows.whole.inputs, &[]).check_finite())
}

/// Refuses NaN, and labels that the loss cannot mean. The model must have been planned for these shapes.
pub(crate) fn batch(model: &Model, batch: &Batch) -> Result<()> {
    batch.check_finite()?;
    if batch.targets.is_empty() {
        return Ok(());
    }
    let (compiled, outputs) = (model.require_compiled()?, model.outputs());
    for (output, target) in compiled.output_target_pairs(batch.targets.len())? {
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

