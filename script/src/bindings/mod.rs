//! Everything that a script can call. These modules only translate to the engine.

pub(crate) mod absent;
mod call;
mod callbacks;
mod checks;
mod classes;
mod collections;
mod compile;
mod convert;
mod data;
mod files;
mod gradients;
mod images;
mod index;
pub mod manual;
mod math;
mod memory;
mod models;
mod natives;
mod operators;
mod plot;
mod reference;
mod registry;
mod search;
mod sorting;
mod storing;
mod surroundings;
mod tables;
mod tensors;
mod training;
mod types;
mod usage;
mod validation;
mod views;

pub(crate) use callbacks::{Backups, ScriptEnd};
pub(crate) use collections::NOT_A_CONDITION;
pub(crate) use registry::Registry;
pub(crate) use types::{describe, with_script_type_names};

/// The functions that are declared here, under their headings in the reference. The engine's classes are
/// the rest.
fn sections() -> Vec<(&'static str, Vec<registry::Function>)> {
    vec![
        ("Making tensors", tensors::making()),
        ("Reading tensors", tensors::reading()),
        ("Shaping", tensors::shaping()),
        ("Computing", math::computing()),
        ("Activations", math::activations()),
        ("Reducing", math::reducing()),
        ("Checking", checks::functions()),
        ("Gradients", gradients::functions()),
        ("Building and inspecting models", models::functions()),
        ("Training and predicting", training::functions()),
        ("Datasets", data::functions()),
        ("Callbacks that run closures or write files", callbacks::functions()),
        ("Measuring memory", memory::functions()),
        ("Cross-validation", validation::functions()),
        ("Searching", search::functions()),
        ("Saving and exchanging models", storing::functions()),
        ("Reading and writing files", files::functions()),
        ("Working with tables", tables::functions()),
        ("The script's surroundings", surroundings::functions()),
    ]
}
