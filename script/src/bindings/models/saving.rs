//! Saving models and loading them.

use std::path::PathBuf;

use nnscript_core::DType;
use nnscript_core::nn::Model;
use nnscript_io::formats::{self, model::SaveOptions, model::torch};
use rhai::{Dynamic, Map};

use super::building::model;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::classes;
use crate::bindings::calls::convert::OneOrMore;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "model.save(path, #{ dtype: \"float32\", include_optimizer })",
            "Writes the model, its optimizer's state and its metadata as one safetensors file. \
             With `\"float16\"` or `\"bfloat16\"` the weights take half the room, and the \
             optimizer's state is by default left out.",
            save,
        ),
        function(
            "load_model(path, #{ compile: true })",
            "The model that `save` wrote, or Keras's `.keras` or `.h5` file, ready to predict or \
             to go on training.",
            |call| load_model(call, call.get("compile")?),
        ),
        function(
            "model.load_weights(path)",
            "Takes only the weights from such a file, or from one that Keras's `save_weights` wrote.",
            load_weights,
        ),
        function(
            "model.load_torch_weights(path, #{ names, ignore })",
            "Takes the weights from a PyTorch `state_dict` in safetensors, converting their \
             layouts. `names` maps a layer's name to its module's, or to `()` to leave it as it \
             is; `ignore` lists modules that are not needed.",
            load_torch_weights,
        ),
        function(
            "model.export_onnx(path)",
            "Writes what the model predicts as an ONNX file, with any batch size.",
            |call| {
                Ok(formats::model::onnx::export(
                    &call.get::<PathBuf>("path")?,
                    &model(call)?,
                )?)
            },
        ),
        function(
            "model.metadata",
            "A map of plain data, such as class names, that can be set and is saved with the \
             model.",
            |call| Ok(classes::plain(model(call)?.metadata())),
        )
        .settable(|call, metadata| {
            call.site.convert::<Map>(metadata, "metadata")?;
            Ok(model(call)?.set_metadata(classes::setting(call, "value", metadata)?)?)
        }),
    ]
}

fn save(call: &Call) -> Result<()> {
    let dtype: DType = call.get("dtype")?;
    if !dtype.is_float() {
        return Err(call.misuse(format!(
            "weights are saved as float32, float16 or bfloat16, not as {dtype}"
        )));
    }
    let include_optimizer = call
        .get::<Option<bool>>("include_optimizer")?
        .unwrap_or(dtype == DType::F32);
    Ok(formats::model::save(
        &call.get::<PathBuf>("path")?,
        &model(call)?,
        SaveOptions {
            dtype,
            include_optimizer,
        },
    )?)
}

fn load_torch_weights(call: &Call) -> Result<()> {
    let module = |(layer, module): (_, Dynamic)| {
        Ok((
            String::from(layer),
            call.site.convert(&module, "each module's name in names")?,
        ))
    };
    let names = torch::Names {
        modules: call
            .get::<Option<Map>>("names")?
            .unwrap_or_default()
            .into_iter()
            .map(module)
            .collect::<Result<_>>()?,
        ignored: call
            .get::<Option<OneOrMore<_>>>("ignore")?
            .map(|all| all.0)
            .unwrap_or_default(),
    };
    Ok(torch::load(
        &call.get::<PathBuf>("path")?,
        &model(call)?,
        &names,
    )?)
}

fn load_model(call: &Call, compile: bool) -> Result<Model> {
    let stored = formats::model::load_with(&call.get::<PathBuf>("path")?, call.engine(), compile)?;
    for warning in stored.warnings.iter() {
        call.site.run.warn(warning);
    }
    Ok(stored.model)
}

fn load_weights(call: &Call) -> Result<()> {
    let path = call.get::<PathBuf>("path")?;
    Ok(formats::model::load_weights(&path, &model(call)?)?)
}
