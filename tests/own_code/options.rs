//! No option of any class is accepted and ignored.

use nnscript_core::config::Value;
use nnscript_nn::binding::{Class, Parameter, classes};

use crate::harness::Folder;

/// Says what a class does, as text that differs if anything in its behaviour does.
const BEHAVIOUR: &str = include_str!("behaviour.rhai");

fn required_argument(class: &Class, parameter: &str) -> &'static str {
    match (class.name, parameter) {
        ("Bidirectional", _) => "SimpleRNN(2)",
        ("EinsumDense", "equation") => "\"ab,bc->ac\"",
        (_, "target_class_ids") => "[1, 2]",
        (_, "num_classes") => "6",
        (_, "layer") => "Dense(2)",
        (_, "activation") => "\"tanh\"",
        (_, "rule") => "|w, g, slots, rate, step| [w - rate * g * (1 + slots.len()), slots]",
        (_, "target_shape") => "[-1, 2]",
        (_, "dims") => "[2, 1]",
        (_, "boundaries") => "[2]",
        (_, "values") => "[0.1, 0.2]",
        (_, "axes") => "1",
        (_, "kernel_size") => "2",
        (_, name) if name.ends_with("rate") || name.ends_with("factor") || name == "stddev" => {
            "0.3"
        }
        _ => "4",
    }
}

/// The other options without which this one has nothing to act on.
fn context(class: &Class, option: &str) -> &'static str {
    match (class.name, option) {
        (_, "nesterov") => "momentum: 0.9,",
        (_, "amsgrad") => "beta_2: 0.1,",
        (_, "fill_value") => "fill_mode: \"constant\",",
        (_, "warmup_steps") => "warmup_target: 1,",
        ("SimpleRNN" | "GRU" | "LSTM" | "MultiHeadAttention", "seed") => "dropout: 0.5,",
        ("Attention" | "AdditiveAttention" | "GroupQueryAttention", "seed") => "dropout: 0.5,",
        ("EinsumDense", name) if name.starts_with("bias_") && name != "bias_axes" => {
            "bias_axes: \"c\","
        }
        (_, "ema_momentum" | "ema_overwrite_frequency") => "use_ema: true,",
        ("BinaryFocalCrossentropy", "alpha") => "apply_class_balancing: true,",
        ("IoU" | "MeanIoU", "axis") => "sparse_y_true: false, sparse_y_pred: false,",
        ("IoU" | "MeanIoU", "ignore_class" | "sparse_y_true") => "sparse_y_pred: false,",
        ("Dice", "reduction") => "axis: 1,",
        ("FBetaScore", "beta") => "threshold: 0.1,",
        (_, "pad_to_max_tokens") => "max_tokens: 20, output_mode: \"count\",",
        ("IntegerLookup", "idf_weights") => {
            "output_mode: \"tf_idf\", vocabulary: [1, 2], idf_weights: [1, 1],"
        }
        (_, "idf_weights") => {
            "output_mode: \"tf_idf\", vocabulary: [\"a\", \"b\"], idf_weights: [1, 1],"
        }
        ("Discretization", "bin_boundaries") => "bin_boundaries: [1],",
        ("Discretization", _) => "num_bins: 3,",
        ("GroupNormalization", "groups") => "",
        ("GroupNormalization", _) => "groups: 2,",
        ("Normalization", "mean" | "axis") => "variance: [1, 2, 3, 4], mean: 1,",
        ("Normalization", _) => "mean: 1, variance: 9,",
        ("MinMaxNorm", "rate" | "axis") | ("MaxNorm", "axis") => "max_value: 0.1,",

        ("EarlyStopping" | "ReduceLROnPlateau", "min_delta") => "patience: 1, monitor: \"loss\",",
        ("EarlyStopping", _) => "patience: 2,",
        ("ReduceLROnPlateau", _) => "patience: 1,",
        _ => "",
    }
}

/// Values of which at least one should be accepted, and make a difference.
fn candidates(option: &str) -> &'static str {
    match option {
        name if name.ends_with("_initializer") => "[Constant(0.37)]",
        name if name.ends_with("_regularizer") => "[L1L2(0.5, 0.5)]",
        name if name.ends_with("_constraint") => "[|w| w * 0.5]",
        "activation" | "recurrent_activation" => r#"["softplus"]"#,
        "backward_layer" => "[GRU(2, #{ go_backwards: true })]",
        "bias_axes" => r#"["c"]"#,
        "score_mode" => r#"["concat"]"#,
        "average" => r#"["micro"]"#,
        "value_range" | "bin_boundaries" | "idf_weights" => "[[-1, 0.5]]",
        "target_class_ids" => "[[1]]",
        "vocabulary" => r#"[["b", "c"], [2, 3]]"#,
        "mask_token" | "oov_token" => r#"["a", 1]"#,
        "num_oov_indices" => "[0]",
        "output_mode" => r#"["count"]"#,
        "standardize" => r#"["lower"]"#,
        "split" => r#"["character"]"#,
        "monitor" => r#"["loss"]"#,
        "noise_shape" => "[[1, 1]]",
        _ => {
            r#"[true, false, 0.5, 0.01, 0.9, 1, 2, 3, -2, 50, "same", "sum", "constant", "nearest", "bilinear",
            "vertical", "fan_out", "uniform", "PR", "max"]"#
        }
    }
}

#[test]
fn every_option_changes_what_its_class_does() {
    let mut script = String::from(BEHAVIOUR);
    for class in classes() {
        let required = class.parameters.iter().filter(|it| it.default.is_none());
        let arguments: String = required
            .map(|it| format!("{}, ", required_argument(class, it.name)))
            .collect();
        // `lazy` acts only on an `Embedding`, and sparse_updates.rhai has it.
        let is_checked = |it: &&Parameter| it.default.is_some() && it.name != "lazy";
        for Parameter { name, .. } in class.parameters.iter().filter(is_checked) {
            script += &format!(
                "check({:?}, {:?}, {name:?}, |options| {}({arguments}options), #{{ {} }}, {});\n",
                class.family,
                class.name,
                class.name,
                context(class, name),
                candidates(name)
            );
        }
    }
    Folder::new()
        .with("options.rhai", script)
        .run(&["--quiet", "options.rhai"])
        .prints("");
}

#[test]
fn none_is_refused_unless_it_is_the_default_or_a_choice() {
    // Where Keras gives `None` a meaning, which the class's own tests check.
    const CHOICES: [&str; 7] = [
        "reduction",
        "standardize",
        "split",
        "activation",
        "recurrent_activation",
        "merge_mode",
        "axis",
    ];
    let mut script = String::new();
    for class in classes() {
        let required = class.parameters.iter().filter(|it| it.default.is_none());
        let arguments: String = required
            .map(|it| format!("{}, ", required_argument(class, it.name)))
            .collect();
        let mut expect_refusal = |option: &str, value: &str| {
            let call = format!("{}({arguments}#{{ {option:?}: {value} }})", class.name);
            script += &format!("try {{ {call}; print({call:?}); }} catch {{}}\n");
        };
        for Parameter { name, default, .. } in class.parameters {
            let is_off = (class.name, *name) == ("AdamW", "weight_decay");
            if default.is_some_and(|default| !matches!(default(), Value::None))
                && !CHOICES.contains(name)
                && !is_off
            {
                expect_refusal(name, "()");
            }
        }
        let is_lacking = |option: &&&str| class.parameters.iter().all(|it| it.name != **option);
        for option in class.unimplemented.iter().filter(is_lacking) {
            for value in ["1", "true", "\"a\""] {
                expect_refusal(option, value);
            }
            if CHOICES.contains(option) {
                expect_refusal(option, "()");
            }
        }
    }
    Folder::new()
        .with("none.rhai", script)
        .run(&["--quiet", "none.rhai"])
        .prints("");
}
