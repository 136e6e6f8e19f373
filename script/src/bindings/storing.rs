//! Saving models and loading them.

use std::path::PathBuf;

use nnscript_core::Variable;
use rhai::Map;

use super::call::Call;
use super::classes;
use super::models::model;
use super::registry::{Function, function};
use crate::fault::Result;
use crate::formats;

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "model.save(path)",
            "Writes the model, its optimizer's state and its metadata as one safetensors file.",
            |call| formats::model::save(&call.get::<PathBuf>("path")?, &model(call)?),
        ),
        function(
            "load_model(path)",
            "The model that `save` wrote, ready to predict or to go on training.",
            |call| Ok(load_model(call)?.model),
        ),
        function("model.load_weights(path)", "Takes only the weights from such a file.", |call| {
            let weights = load_model(call)?
                .model
                .weights()
                .iter()
                .map(Variable::value)
                .collect::<Result<Vec<_>, _>>()?;
            Ok(model(call)?.set_weights(&weights)?)
        }),
        function(
            "model.metadata",
            "A map of plain data, such as class names, that can be set and is saved with the model.",
            |call| Ok(classes::plain(model(call)?.metadata())),
        )
        .settable(|call, metadata| {
            call.site.convert::<Map>(metadata, "metadata")?;
            Ok(model(call)?.set_metadata(classes::setting(call, "value", metadata)?)?)
        }),
    ]
}

fn load_model(call: &Call) -> Result<formats::model::Stored> {
    formats::model::load(&call.get::<PathBuf>("path")?, call.engine())
}
