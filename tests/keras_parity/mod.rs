//! Agreement with Keras: a test for each recording in `cases`.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use crate::harness::{Folder, root};

fn cases() -> PathBuf {
    root().join("tests/keras_parity/cases")
}

fn check(name: &str) {
    let script = cases().join(name).with_extension("rhai");
    Folder::new()
        .run(&[script.to_str().unwrap(), "save_to=model.safetensors"])
        .succeeds();
}

macro_rules! recordings {
    ($($name:ident)+) => {
        const NAMES: &[&str] = &[$(stringify!($name)),+];

        $(#[test]
        fn $name() {
            check(stringify!($name));
        })+
    };
}

#[test]
fn every_recording_has_a_test() {
    let paths = fs::read_dir(cases())
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let stems: BTreeSet<_> = paths
        .map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned())
        .collect();
    let untested = Vec::from_iter(stems.iter().filter(|stem| !NAMES.contains(&stem.as_str())));
    assert!(
        untested.is_empty(),
        "add {untested:?} to the list in this file"
    );
}

recordings! {
    activation_elu
    activation_gelu
    activation_hard_sigmoid
    activation_leaky_relu
    activation_log_softmax
    activation_mish
    activation_relu
    activation_relu6
    activation_selu
    activation_sigmoid
    activation_silu
    activation_softmax
    activation_softplus
    activation_softsign
    activation_tanh
    attention_causal
    attention_cross
    attention_scores
    average_pooling1d
    average_pooling2d_same
    batch_normalization_axis
    batch_normalization_image
    bidirectional_lstm
    bidirectional_merge_modes
    bidirectional_states
    conv1d_causal
    conv1d_causal_strided
    conv1d_strided
    conv1d_transpose
    conv2d_dilated
    conv2d_even_kernel
    conv2d_group_for_each_channel
    conv2d_grouped
    conv2d_same_strided
    conv2d_transpose_dilated
    conv2d_transpose_even_kernel
    conv2d_transpose_same
    conv2d_transpose_valid
    conv2d_transpose_wide_strides
    conv2d_valid
    cropping2d
    depthwise_conv1d
    depthwise_conv2d
    early_stopping
    early_stopping_baseline
    embedding
    embedding_masked_lstm
    embedding_masked_pooling
    fit_class_weight
    fit_class_weight_binary
    fit_class_weight_one_hot
    fit_initial_epoch
    fit_sample_weight
    fit_sample_weight_binary
    fit_sample_weight_per_step
    frozen_layers
    global_average_pooling1d
    global_max_pooling2d
    group_normalization
    group_normalization_axis
    gru
    gru_reset_before
    gru_states
    lambda
    layer_elu_softmax
    layer_leaky_relu
    layer_normalization
    layer_normalization_axes
    layer_prelu
    layer_prelu_shared_axes
    layer_relu_options
    loss_binary_crossentropy
    loss_binary_crossentropy_logits
    loss_binary_smoothing
    loss_custom
    loss_custom_scalar
    loss_huber
    loss_kl_divergence
    loss_label_smoothing
    loss_mae
    loss_poisson
    loss_sparse_crossentropy
    loss_sparse_crossentropy_per_step
    lstm_backwards
    lstm_last_step
    lstm_states
    masked_activations
    masked_add
    masked_add_unmasked
    masked_attention
    masked_attention_values
    masked_average_opposite
    masked_backwards_sequences
    masked_batch_normalization
    masked_bidirectional
    masked_bidirectional_last_step
    masked_bidirectional_sequences
    masked_concatenate
    masked_concatenate_opposite
    masked_concatenate_steps
    masked_concatenate_unmasked
    masked_convolution
    masked_global_max_pooling
    masked_group_normalization
    masked_initial_state
    masked_lambda
    masked_loss_and_metrics
    masked_maximum
    masked_minimum_opposite
    masked_multiply
    masked_multiply_opposite
    masked_multiply_unmasked
    masked_nested_model
    masked_normalization
    masked_rescaling
    masked_sample_weight
    masked_stacked_recurrent
    masked_time_distributed
    max_pooling1d
    max_pooling2d
    max_pooling2d_overlapping
    merge_add
    merge_average
    merge_broadcast
    merge_concatenate
    merge_dot
    merge_dot_normalized
    merge_dot_sequences
    merge_maximum
    merge_minimum
    merge_multiply
    merge_subtract
    metrics_as_classes
    metrics_by_name
    metrics_of_regression
    metrics_on_logits
    nested_frozen_model
    nested_models
    normalization_adapted
    normalization_adapted_inverse
    normalization_given
    optimizer_adagrad
    optimizer_adam
    optimizer_adam_amsgrad
    optimizer_adamw
    optimizer_clipnorm
    optimizer_clipvalue
    optimizer_cosine_decay_alpha
    optimizer_cosine_decay_warmup
    optimizer_exponential_decay
    optimizer_global_clipnorm
    optimizer_inverse_time_decay
    optimizer_piecewise_constant_decay
    optimizer_polynomial_decay
    optimizer_rmsprop
    optimizer_rmsprop_centered
    optimizer_sgd_momentum
    optimizer_weight_decay_momentum
    outputs_by_name
    outputs_in_order
    outputs_sample_weight
    permute
    pooling1d_same
    random_rotation_constant
    random_rotation_nearest
    random_rotation_nearest_pixel
    random_rotation_reflect
    random_rotation_wrap
    random_translation_constant
    random_translation_nearest
    random_translation_reflect
    random_translation_wrap
    recurrent_relu
    reduce_on_plateau
    regularizers
    regularizers_elsewhere
    repeat_vector
    rescaling
    reshaping1d
    residual_block
    resizing_bilinear
    resizing_nearest
    scenario_autoencoder
    scenario_cnn
    scenario_lstm
    scenario_mlp
    separable_conv1d
    separable_conv2d
    separable_conv2d_strided
    shared_batch_normalization
    shared_layers
    simple_rnn
    time_distributed_conv
    timeseries_windows
    timeseries_windows_strided
    train_on_batch
    transformer_block
    uneven_branches
    up_sampling2d
    up_sampling2d_bilinear
    zero_padding2d
}
