//! Low-rank adapters.

use std::path::PathBuf;

use nnscript_core::nn::Lora;
use nnscript_io::formats::model::{check_name, file};

use super::building::layer;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::OneOrMore;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "layer.enable_lora(rank, #{ alpha, targets, modules_to_save })",
            "Freezes a model or a layer, and gives its kernels adapters of this rank to train, scaled by \
             `alpha / rank`. `targets` names what gets them, and `modules_to_save` what is not frozen.",
            enable_lora,
        ),
        function(
            "layer.merge_lora()",
            "Adds the adapters to their kernels, and lets them go.",
            |call| Ok(layer(call)?.merge_lora()?),
        ),
        function(
            "layer.save_lora_weights(path)",
            "Writes only the adapters, and the layers that are not frozen.",
            |call| {
                let path: PathBuf = call.get("path")?;
                check_name(&path)?;
                Ok(file::write(&path, &layer(call)?.save_lora()?)?)
            },
        ),
        function(
            "layer.load_lora_weights(path)",
            "Takes those from such a file, in place of any that it has. It needs no `enable_lora` first.",
            |call| {
                let path: PathBuf = call.get("path")?;
                let loaded = layer(call)?.load_lora(file::read(&path, call.engine())?);
                Ok(loaded.map_err(|error| error.within(path.display()))?)
            },
        ),
    ]
}

fn enable_lora(call: &Call) -> Result<()> {
    let mut options = Lora::new(call.get("rank")?);
    if let Some(alpha) = call.get("alpha")? {
        options = options.alpha(alpha);
    }
    if let Some(names) = call.get::<Option<OneOrMore<String>>>("targets")? {
        options = options.targets(names.0);
    }
    if let Some(names) = call.get::<Option<OneOrMore<String>>>("modules_to_save")? {
        options = options.modules_to_save(names.0);
    }
    Ok(layer(call)?.enable_lora(&options)?)
}
