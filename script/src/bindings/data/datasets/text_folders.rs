//! Keras's `text_dataset_from_directory`: a folder of texts for each class, read as they are needed.

use nnscript_core::Engine;
use nnscript_core::train::Data;
use nnscript_io::formats::folder::Kind;
use nnscript_nn::binding::data_from_loader;

use super::folders::{Files, from_directory};
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::data::text::read;
use crate::fault::Result;

pub(super) fn dataset_function() -> Function {
    function(
        "text_dataset_from_directory(dir, #{ labels: \"inferred\", label_mode: \"int\", \
         class_names, batch_size: 32, max_length, shuffle: true, seed, validation_split, subset })",
        "The `.txt` files in a folder for each class, as strings of at most `max_length` characters.",
        |call| {
            let max_length = call.get("max_length")?;
            from_directory(call, Kind::Texts, move |files, engine| {
                data(files, engine, max_length)
            })
        },
    )
}

fn data(files: &Files, engine: &Engine, max_length: Option<usize>) -> Result<Data> {
    let samples = files.paths.len();
    let files = files.clone();
    let engine = engine.clone();
    let batch = move |rows: &[usize]| {
        let text = |&row: &usize| {
            let mut text = read(&files.paths[row], &engine)?;
            if let Some((end, _)) = max_length.and_then(|length| text.char_indices().nth(length)) {
                text.truncate(end);
            }
            Ok(text)
        };
        let texts = rows
            .iter()
            .map(text)
            .collect::<nnscript_core::Result<Vec<_>>>()?;
        files.batch(engine.strings([rows.len()], texts)?, rows)
    };
    Ok(data_from_loader(
        batch(&[])?,
        samples,
        move |order, positions| {
            batch(&Vec::from_iter(
                positions.map(|position| order.sample(position)),
            ))
        },
    )?)
}
