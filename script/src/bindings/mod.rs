//! Everything that a script can call. These modules only translate to the engine.

mod callbacks;
pub(crate) mod calls;
pub(crate) mod custom;
mod data;
pub(crate) mod manual;
mod memory;
mod models;
mod process;
mod search;
pub(crate) mod tensors;

pub(crate) use self::callbacks::{Backups, ScriptEnd};
use self::calls::registry;
pub(crate) use self::calls::registry::Registry;
pub(crate) use self::calls::types::{describe, with_script_type_names};
use self::data::{datasets, files, tables, text};
use self::models::{building, lora, metrics, pretrained, saving, training, validation};
use self::tensors::{
    arranging, assertions, basics, elementwise, gradients, images, indexing, linear_algebra, math,
};

/// The functions that are declared here, under their headings in the reference. The engine's
/// classes are the rest.
fn sections() -> Vec<(&'static str, Vec<registry::Function>)> {
    vec![
        ("Making tensors", basics::making()),
        ("Reading tensors", basics::reading()),
        ("Shaping", basics::shaping()),
        ("Cutting and rearranging", arranging::functions()),
        ("Computing", math::computing()),
        ("Elementwise functions", elementwise::functions()),
        ("Products and norms", linear_algebra::functions()),
        ("Picking and counting by index", indexing::functions()),
        ("Images and windows", images::functions()),
        ("Activations", math::activations()),
        ("Reducing", math::reducing()),
        ("Checking", assertions::functions()),
        ("Gradients", gradients::functions()),
        ("Building and inspecting models", building::functions()),
        ("Training and predicting", training::functions()),
        ("Pretrained models", pretrained::functions()),
        #[cfg(feature = "tokenizer")]
        ("Tokenizers", models::tokenizer::functions()),
        ("Low-rank adapters", lora::functions()),
        ("Your own layers", custom::layer_functions()),
        ("Planned steps", custom::step_functions()),
        ("Metrics in your own loop", metrics::functions()),
        ("Datasets", datasets::functions()),
        (
            "Callbacks that run closures or write files",
            callbacks::functions(),
        ),
        ("Measuring memory", memory::functions()),
        ("Cross-validation", validation::functions()),
        ("Searching", search::functions()),
        ("Saving and exchanging models", saving::functions()),
        ("Reading and writing files", files::functions()),
        ("Working with tables", tables::functions()),
        ("Working with text", text::functions()),
        ("The script's surroundings", process::functions()),
    ]
}
