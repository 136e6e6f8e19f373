//! Warnings about data that a fit can run on, but that will probably train badly.

use alloc::{collections::BTreeSet, format, string::String, vec::Vec};

use crate::{
    Result,
    ext::TensorExt,
    nn::Model,
    train::{
        compile::Compiled,
        data::{Data, Feed},
    },
};

/// How many of the unseen classes a warning names.
const CLASSES_SHOWN: usize = 5;

/// A warning if the rows that `validation_split` holds out have classes that the training rows
/// lack.
pub(super) fn unseen_classes(compiled: &Compiled, held_out: &Data) -> Result<Option<String>> {
    let Some(rows) = held_out.as_rows().filter(|rows| rows.windows.is_none()) else {
        return Ok(None);
    };
    for (output, target) in compiled.output_target_pairs(rows.whole.targets.len())? {
        let y = &rows.whole.targets[target];
        // The values in a row of targets: one for a class id, or one for each class if one-hot.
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
        let mut seen = BTreeSet::new();
        let mut unseen = BTreeSet::new();
        let mut row = 0;
        let mut column = 0;
        let mut argmax = 0;
        let mut largest = 0.0;
        y.for_each_value(|value| {
            if column == 0 || value > largest {
                argmax = column;
                largest = value;
            }
            column += 1;
            if column == width {
                let id = if width == 1 { value as usize } else { argmax };
                if row < rows.samples.start {
                    seen.insert(id);
                } else if !seen.contains(&id) {
                    unseen.insert(id);
                }
                row += 1;
                column = 0;
            }
        })?;
        if !unseen.is_empty() {
            return Ok(Some(format!(
                "validation_split holds out the last rows, and they have {} class(es) that \
                 training never sees, such as {:?}; shuffle the rows first",
                unseen.len(),
                unseen.iter().take(CLASSES_SHOWN).collect::<Vec<_>>()
            )));
        }
    }
    Ok(None)
}

/// A warning if batch statistics would be taken from one sample.
pub(super) fn batch_of_one(model: &Model, feed: &Feed) -> Option<String> {
    feed.known_sizes().find(|&size| size == 1)?;
    let layer = model
        .flatten()
        .into_iter()
        .find(|layer| layer.class_name() == "BatchNormalization" && layer.trainable())?;
    Some(format!(
        "{} samples in batches of {} leave a batch of one, which spoils the statistics of \
         BatchNormalization layer {:?}; change the batch size",
        feed.samples()?,
        feed.batch_size,
        layer.name()
    ))
}

/// A warning if a stateful layer would carry its states between unrelated samples.
pub(super) fn shuffled_states(model: &Model, feed: &Feed) -> Option<String> {
    (feed.shuffle && model.is_stateful()).then(|| {
        "the model has a stateful layer, but the rows are shuffled, so a batch does not go on from \
         the one before it; give fit shuffle: false"
            .into()
    })
}
