//! Names that people will try and that are not here: those that are not needed, and those that are
//! not built.

use nnscript_io::names;

const FREED_AT_ONCE: &str =
    "a tensor or model is freed as soon as the last variable that holds it is gone";
const NO_GRAPH: &str =
    "gradients exist only inside value_and_grad, so a tensor never holds a graph";

pub(crate) const UNNEEDED: [(&str, &str); 8] = [
    (
        "prefetch",
        "images are decoded ahead of the step by themselves, and other data needs no waiting for",
    ),
    ("dispose", FREED_AT_ONCE),
    ("tidy", FREED_AT_ONCE),
    (
        "empty_cache",
        "there is no cache: freed memory goes straight back to the system",
    ),
    (
        "clear_session",
        "there is no session: nothing global holds a model, so it is freed with its last variable",
    ),
    (
        "zero_grad",
        "gradients never pile up: each value_and_grad returns new ones",
    ),
    ("no_grad", NO_GRAPH),
    ("detach", NO_GRAPH),
];

const UNBUILT: &str = "\
    Adafactor AlphaDropout ConvLSTM2D Ftrl Hashing RNN TerminateOnNaN predict_on_batch save_weights \
    test_on_batch";

const UNBUILT_OPTIONS: [(&str, &str); 13] = [
    (
        "compile",
        "run_eagerly steps_per_execution jit_compile auto_scale_loss",
    ),
    ("text_dataset_from_directory", "follow_links format verbose"),
    ("evaluate", "callbacks return_dict"),
    ("scan", "unroll"),
    ("predict", "callbacks"),
    ("Input", "batch_shape sparse ragged tensor optional"),
    ("Lambda", "output_shape mask arguments input_shape"),
    ("apply", "count_weights"),
    (
        "TensorBoard",
        "write_graph write_images write_steps_per_second profile_batch embeddings_freq \
         embeddings_metadata",
    ),
    (
        "image_dataset_from_directory",
        "follow_links pad_to_aspect_ratio data_format format verbose",
    ),
    ("save_img", "data_format file_format"),
    ("load_model", "custom_objects safe_mode"),
    ("timeseries_dataset_from_array", "seed"),
];

/// Why there is no function of this name, if it is one that people would expect.
pub(crate) fn explain(name: &str) -> Option<String> {
    if let Some((_, why)) = UNNEEDED.iter().find(|(unneeded, _)| *unneeded == name) {
        return Some(format!(
            "there is no {name}, because it is not needed\n{why}\nhelp: remove the call"
        ));
    }
    let is_unbuilt = UNBUILT.split_whitespace().any(|unbuilt| unbuilt == name);
    is_unbuilt
        .then(|| format!("{name} is not implemented yet\nhelp: the script reference lists what is"))
}

pub(crate) fn is_unbuilt_option(function: &str, option: &str) -> bool {
    let lists = UNBUILT_OPTIONS.iter().filter(|(name, _)| *name == function);
    lists
        .flat_map(|(_, options)| options.split(' '))
        .any(|unbuilt| names::same_name(unbuilt, option))
}
