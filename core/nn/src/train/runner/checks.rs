//! Checks for data that would otherwise train or score silently and wrongly.

use crate::{
    Result,
    ext::TensorExt,
    nn::Model,
    train::{
        data::{Batch, Data},
        loss::targets::classes,
    },
};

/// Checks in-memory data before any step has changed the model. Batches from a generator or a
/// loader are checked as they arrive.
pub(crate) fn rows(model: &Model, data: &Data) -> Result<()> {
    let Some(rows) = data.as_rows() else {
        return Ok(());
    };
    if model.is_step() {
        return Ok(());
    }
    batch(model, &rows.whole.clone().ordered_for(model)?)
}

/// Like [`rows`], but only for the inputs, since `predict` ignores targets.
pub(crate) fn inputs(model: &Model, data: &Data) -> Result<()> {
    let Some(rows) = data.as_rows() else {
        return Ok(());
    };
    Batch::new(&rows.whole.clone().ordered_for(model)?.inputs, &[]).check_finite()
}

/// Refuses NaN, and labels outside the loss's range. The model must have been planned for these
/// shapes.
pub(crate) fn batch(model: &Model, batch: &Batch) -> Result<()> {
    // Only the user's step knows what its data means.
    if model.is_step() {
        return Ok(());
    }
    batch.check_finite()?;
    if batch.targets.is_empty() {
        return Ok(());
    }
    let compiled = model.require_compiled()?;
    let outputs = model.outputs();
    // A model that takes its input's shape from a batch of strings has not seen one yet.
    if outputs.is_empty() {
        return Ok(());
    }
    for (output, target) in compiled.output_target_pairs(batch.targets.len())? {
        let y = &batch.targets[target];
        let classes = classes(outputs[output].shape());
        let Some(loss) = &compiled.objectives[output].loss else {
            continue;
        };
        if !loss.classifies() || y.size() == 0 {
            continue;
        }
        let mut lowest = f32::INFINITY;
        let mut highest = f32::NEG_INFINITY;
        y.for_each_value(|label| {
            if !loss.ignores(label) {
                lowest = lowest.min(label as f32);
                highest = highest.max(label as f32);
            }
        })?;
        if loss.is_sparse() {
            let invalid = if lowest < 0.0 { lowest } else { highest };
            ensure!(
                lowest >= 0.0 && highest < classes as f32,
                Argument,
                "{invalid} is not a class id for {classes} classes: the labels run from {lowest} \
                 to {highest}";
                "class ids count from 0, and the last layer needs a unit for each"
            );
        } else {
            ensure!(
                lowest >= 0.0 && (highest <= 1.0 || !loss.is_binary()),
                Argument,
                "{} needs targets from 0 to 1, but they run from {lowest} to {highest}",
                loss.name();
                "scale them, or for class ids use \"sparse_categorical_crossentropy\""
            );
        }
    }
    Ok(())
}
