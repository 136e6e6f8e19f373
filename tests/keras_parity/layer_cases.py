"""Each layer with its options, and the ways in which layers are joined."""

from typing import Any

from keras import ops

from recorder import Call, Case, Function, K, Name, Value

ROW, SERIES, IMAGE, SMALL_IMAGE = (6,), (7, 3), (7, 6, 3), (5, 4, 2)
FILL_MODES = ("reflect", "wrap", "nearest", "constant")
PADDED = K.Embedding(9, 4, mask_zero=True)

# Keras 3.16.0 drops the mask after a recurrent or time-distributed layer, with a warning. Earlier ones hand it on.
HANDS_ON_MASKS = "3.15 jax"


def between(name: str, shape: tuple[int, ...], *layers: Call, **settings: Value) -> Case:
    """Puts weights on both sides of `layers`, so that their input gradient is checked too."""
    return Case(name, shape, [K.Dense(4), *layers, K.Dense(2)], **settings)


def merged(name: str, layer: Call, shape: tuple[int, ...] = ROW) -> Case:
    nodes = {"a": (K.Dense(4), "x"), "b": (K.Dense(4, activation="tanh"), "x")}
    return Case(name, shape, {**nodes, "both": (layer, ["a", "b"]), "y": (K.Dense(2), "both")})


def masked(name: str, *layers: Call, **settings: Value) -> Case:
    return Case(f"masked_{name}", (5,), [PADDED, *layers, K.Dense(2)], tokens=9, **settings)


def masked_graph(name: str, nodes: dict[str, tuple[Any, ...]], **settings: Value) -> Case:
    return Case(f"masked_{name}", (5,), {"words": (PADDED, "x"), **nodes}, tokens=9, **settings)


def masked_merge(name: str, layer: Call, other: Call = PADDED) -> Case:
    nodes = {"a": (K.Dense(4), "words"), "b": (other, "x"), "both": (layer, ["a", "b"])}
    return masked_graph(name, {**nodes, "y": (K.Dense(2), "both")})


def masked_pair(name: str, layer: Call) -> Case:
    """Merges two sequences whose padding is at opposite ends."""
    nodes: dict[str, tuple[Any, ...]] = {
        "reversed": (K.Lambda(Function(lambda x: ops.flip(x, 1), "|x| x.flip(1)")), "x"),
        "others": (PADDED, "reversed"),
        "both": (layer, ["words", "others"]),
        "y": (K.Dense(2), "both"),
    }
    return masked_graph(f"{name}_opposite", nodes)


def moved(name: str, layer: Call) -> Case:
    """Equal bounds take the chance out of a random motion."""
    return Case(name, SMALL_IMAGE, [K.Dense(2), layer], augments=True, samples=5)


SCENARIOS = [
    Case(
        "scenario_cnn",
        (8, 8, 3),
        [
            K.Conv2D(16, (3, 3), padding="same"),
            K.Activation("relu"),
            K.Conv2D(16, (3, 3), padding="same"),
            K.Activation("relu"),
            K.GlobalAveragePooling2D(),
            K.Dense(10, activation="softmax", name="classifier"),
        ],
        "categorical_crossentropy",
        K.SGD(learning_rate=0.1, momentum=0.9, nesterov=True),
        ["accuracy"],
        "one_hot",
    ),
    Case(
        "scenario_lstm",
        (12, 9),
        [
            K.LSTM(7, return_sequences=True),
            K.Dropout(0.0),
            K.LSTM(7, return_sequences=True),
            K.TimeDistributed(K.Dense(1)),
        ],
        optimizer=K.Adam(learning_rate=0.01),
        any_length=True,
    ),
    Case(
        "scenario_autoencoder",
        (3, 4),
        [
            K.Flatten(),
            K.BatchNormalization(axis=1, momentum=0.99),
            K.Dense(9, activation="selu"),
            K.BatchNormalization(axis=1, momentum=0.99),
            K.Dense(12),
            K.Reshape((3, 4)),
        ],
        metrics=["accuracy"],
        samples=23,
        fit={"batch_size": 8},
    ),
    Case(
        "scenario_mlp",
        (16,),
        [K.Dense(12, activation="relu"), K.Dense(8, activation="relu"), K.Dense(6, activation="softmax")],
        "categorical_crossentropy",
        "adam",
        targets="one_hot",
        samples=27,
        fit={"validation_split": 0.2},
    ),
]

ACTIVATIONS = [
    between(f"activation_{name}", ROW, K.Activation(name))
    for name in (
        "relu relu6 leaky_relu elu selu gelu silu mish sigmoid hard_sigmoid "
        "tanh softplus softsign softmax log_softmax"
    ).split()
] + [
    between("layer_leaky_relu", ROW, K.LeakyReLU(negative_slope=0.1)),
    between("layer_prelu", ROW, K.PReLU()),
    between("layer_prelu_shared_axes", SMALL_IMAGE, K.PReLU(shared_axes=[1, 2]), K.PReLU(shared_axes=[2])),
    between("layer_relu_options", ROW, K.ReLU(max_value=1.0, negative_slope=0.2, threshold=0.3)),
    between("layer_elu_softmax", SERIES, K.ELU(0.5), K.Softmax(axis=1)),
]

IMAGES = [
    between("conv2d_valid", IMAGE, K.Conv2D(5, 3, activation="relu")),
    between("conv2d_same_strided", IMAGE, K.Conv2D(5, 3, strides=2, padding="same")),
    between("conv2d_even_kernel", IMAGE, K.Conv2D(3, (2, 4), padding="same", use_bias=False)),
    between("conv2d_dilated", IMAGE, K.Conv2D(3, 3, dilation_rate=2, padding="same")),
    between("conv2d_grouped", IMAGE, K.Conv2D(6, 3, groups=2)),
    between("conv2d_transpose_same", IMAGE, K.Conv2DTranspose(3, 3, strides=2, padding="same")),
    between("conv2d_transpose_valid", IMAGE, K.Conv2DTranspose(3, 2, strides=2)),
    between("depthwise_conv2d", IMAGE, K.DepthwiseConv2D(3, depth_multiplier=2, padding="same")),
    between("separable_conv2d", IMAGE, K.SeparableConv2D(5, 3, padding="same")),
    between("max_pooling2d", IMAGE, K.MaxPooling2D(2)),
    between("max_pooling2d_overlapping", IMAGE, K.MaxPooling2D(3, strides=2, padding="same")),
    between("average_pooling2d_same", IMAGE, K.AveragePooling2D(3, strides=2, padding="same")),
    between("global_max_pooling2d", IMAGE, K.GlobalMaxPooling2D()),
    between("up_sampling2d", IMAGE, K.UpSampling2D(2)),
    between("zero_padding2d", IMAGE, K.ZeroPadding2D(((1, 0), (2, 1)))),
    between("cropping2d", IMAGE, K.Cropping2D(((1, 0), (2, 1)))),
    between("rescaling", IMAGE, K.Rescaling(0.5, offset=-1.0)),
    between("batch_normalization_image", IMAGE, K.BatchNormalization(momentum=0.9)),
    between("group_normalization", IMAGE, K.GroupNormalization(groups=2)),
    between(
        "conv2d_group_for_each_channel", SMALL_IMAGE, K.Conv2D(8, (3, 2), strides=(2, 1), padding="same", groups=4)
    ),
    between(
        "conv2d_transpose_even_kernel", (3, 2, 2), K.Conv2DTranspose(2, (4, 2), strides=(2, 3), padding="same")
    ),
    between("conv2d_transpose_wide_strides", (3, 2, 2), K.Conv2DTranspose(2, (2, 1), strides=3)),
    between(
        "conv2d_transpose_dilated",
        (3, 2, 2),
        K.Conv2DTranspose(2, (3, 2), dilation_rate=2, padding="same"),
        K.Conv2DTranspose(2, 2, dilation_rate=2),
    ),
    between(
        "separable_conv2d_strided",
        SMALL_IMAGE,
        K.SeparableConv2D(3, 2, strides=2, padding="same", depth_multiplier=2),
    ),
    between("up_sampling2d_bilinear", (3, 2, 2), K.UpSampling2D((2, 3), interpolation="bilinear")),
    between("resizing_bilinear", SMALL_IMAGE, K.Resizing(8, 3), K.Resizing(3, 5)),
    between(
        "resizing_nearest",
        SMALL_IMAGE,
        K.Resizing(8, 3, interpolation="nearest"),
        K.Resizing(4, 7, interpolation="nearest"),
    ),
    *(
        moved(
            f"random_translation_{mode}",
            K.RandomTranslation((0.33, 0.33), (-0.6, -0.6), fill_mode=mode, fill_value=0.5),
        )
        for mode in FILL_MODES
    ),
    *(
        moved(f"random_rotation_{mode}", K.RandomRotation((0.11, 0.11), fill_mode=mode, fill_value=0.5))
        for mode in FILL_MODES
    ),
    moved("random_rotation_nearest_pixel", K.RandomRotation((-0.3, -0.3), interpolation="nearest")),
]

NORMALIZATIONS = [
    between(
        "layer_normalization_axes",
        SMALL_IMAGE,
        K.LayerNormalization(axis=[1, 3], center=False),
        K.LayerNormalization(axis=2),
    ),
    between(
        "group_normalization_axis",
        (4, 3, 2),
        K.GroupNormalization(2, axis=1),
        K.GroupNormalization(-1, scale=False),
    ),
    between("batch_normalization_axis", SERIES, K.BatchNormalization(axis=1, momentum=0.5, scale=False)),
    between(
        "normalization_given",
        ROW,
        K.Normalization(mean=[1.0, -2.0, 0.5, 0.0], variance=[4.0, 2.0, 1.0, 3.0]),
        K.Normalization(axis=None, mean=0.5, variance=0.25, invert=True),
    ),
    Case(
        "normalization_adapted",
        SERIES,
        [Name("scaler"), K.Dense(2)],
        shared={"scaler": K.Normalization()},
        adapt="scaler",
    ),
    Case(
        "normalization_adapted_inverse",
        SERIES,
        [Name("scaler"), K.Dense(2)],
        shared={"scaler": K.Normalization(axis=1, invert=True)},
        adapt="scaler",
    ),
]

SEQUENCES = [
    between("conv1d_causal", SERIES, K.Conv1D(4, 3, padding="causal", dilation_rate=2)),
    between("conv1d_strided", SERIES, K.Conv1D(4, 3, strides=2)),
    between("max_pooling1d", SERIES, K.MaxPooling1D(2)),
    between("average_pooling1d", SERIES, K.AveragePooling1D(2)),
    between("global_average_pooling1d", SERIES, K.GlobalAveragePooling1D()),
    between("permute", SERIES, K.Permute((2, 1))),
    between("repeat_vector", ROW, K.RepeatVector(3)),
    between("layer_normalization", SERIES, K.LayerNormalization()),
    between("simple_rnn", SERIES, K.SimpleRNN(5)),
    between("lstm_last_step", SERIES, K.LSTM(5)),
    between("lstm_backwards", SERIES, K.LSTM(5, go_backwards=True, return_sequences=True)),
    between("gru", SERIES, K.GRU(5, return_sequences=True)),
    between("bidirectional_lstm", SERIES, K.Bidirectional(K.LSTM(3, return_sequences=True))),
    Case("embedding", (6,), [K.Embedding(9, 4), K.Flatten(), K.Dense(2)], tokens=9),
    Case("embedding_masked_lstm", (6,), [K.Embedding(9, 4, mask_zero=True), K.LSTM(5), K.Dense(2)], tokens=9),
    Case(
        "embedding_masked_pooling",
        (6,),
        [K.Embedding(9, 4, mask_zero=True), K.GlobalAveragePooling1D(), K.Dense(2)],
        tokens=9,
    ),
    between("conv1d_causal_strided", SERIES, K.Conv1D(3, 4, strides=2, padding="causal")),
    between(
        "conv1d_transpose",
        (3, 2),
        K.Conv1DTranspose(3, 4, strides=2, padding="same"),
        K.Conv1DTranspose(2, 3, strides=2),
    ),
    between("depthwise_conv1d", SERIES, K.DepthwiseConv1D(2, strides=2, padding="same", depth_multiplier=2)),
    between(
        "separable_conv1d", SERIES, K.SeparableConv1D(3, 3, dilation_rate=2, padding="same", activation="tanh")
    ),
    between(
        "pooling1d_same",
        SERIES,
        K.AveragePooling1D(4, strides=1, padding="same"),
        K.MaxPooling1D(2, padding="same"),
        K.GlobalMaxPooling1D(keepdims=True),
    ),
    between("reshaping1d", SERIES, K.ZeroPadding1D((2, 1)), K.UpSampling1D(2), K.Cropping1D((3, 1))),
    between(
        "gru_reset_before", SERIES, K.GRU(3, reset_after=False, return_sequences=True), K.GRU(3, use_bias=False)
    ),
    between(
        "recurrent_relu",
        (4, 3),
        K.SimpleRNN(3, activation="relu", return_sequences=True),
        K.GRU(3, activation="relu", return_sequences=True),
        K.LSTM(3, activation="relu", recurrent_activation="hard_sigmoid"),
    ),
    between(
        "bidirectional_merge_modes",
        (4, 3),
        K.Bidirectional(K.GRU(3, return_sequences=True), merge_mode="sum"),
        K.Bidirectional(K.SimpleRNN(3, return_sequences=True), merge_mode="mul"),
        K.Bidirectional(K.SimpleRNN(3), merge_mode="ave"),
    ),
    between("time_distributed_conv", (3, 4, 2), K.TimeDistributed(K.Conv1D(2, 2)), K.TimeDistributed(K.Flatten())),
    Case(
        "lstm_states",
        SERIES,
        {
            "last, h, c": (K.LSTM(3, return_state=True), "x"),
            "y": (K.LSTM(3, return_sequences=True), "prompt", {"initial_state": [Name("h"), Name("c")]}),
        },
        other_inputs={"prompt": (4, 2)},
    ),
    Case(
        "gru_states",
        SERIES,
        {
            "steps, h": (
                K.GRU(3, return_sequences=True, return_state=True, go_backwards=True),
                "x",
                {"initial_state": Name("start")},
            ),
            "y": (K.SimpleRNN(3), "steps", {"initial_state": Name("h")}),
        },
        other_inputs={"start": (3,)},
    ),
    Case(
        "bidirectional_states",
        (4, 3),
        {
            "steps, h, c, back_h, back_c": (
                K.Bidirectional(K.LSTM(2, return_sequences=True, return_state=True)),
                "x",
            ),
            "later": (K.Bidirectional(K.GRU(2)), "steps", {"initial_state": [Name("back_h"), Name("c")]}),
            "y": (K.Concatenate(), ["later", "h", "back_c"]),
        },
    ),
]

ATTENTION = [
    Case("attention_causal", (4, 3), {"y": (K.MultiHeadAttention(2, 3), ("x", "x"), {"use_causal_mask": True})}),
    # Keras on JAX takes a value_dim of its own only when it is asked for the scores.
    Case(
        "attention_cross",
        (4, 3),
        {
            "y, scores": (
                K.MultiHeadAttention(3, 2, value_dim=4, output_shape=5),
                ("x", "values", "keys"),
                {"return_attention_scores": True},
            )
        },
        other_inputs={"values": (5, 2), "keys": (5, 6)},
        outputs="y",
    ),
    Case(
        "attention_scores",
        (4, 3),
        {
            "y, scores": (
                K.MultiHeadAttention(2, 2, use_bias=False),
                ("x", "values"),
                {"return_attention_scores": True, "use_causal_mask": True},
            ),
            "flat": (K.Flatten(), "scores"),
        },
        other_inputs={"values": (5, 2)},
        outputs="y flat",
    ),
]

MASKS = [
    masked(
        "stacked_recurrent",
        K.GRU(3, return_sequences=True),
        K.Dense(3),
        K.Dropout(0.0),
        K.SimpleRNN(3, go_backwards=True),
        reference=HANDS_ON_MASKS,
    ),
    masked("bidirectional_last_step", K.Bidirectional(K.LSTM(2))),
    masked("backwards_sequences", K.LSTM(3, return_sequences=True, go_backwards=True), K.Flatten()),
    masked(
        "bidirectional",
        K.Bidirectional(K.LSTM(2, return_sequences=True)),
        K.Bidirectional(K.GRU(2)),
        reference=HANDS_ON_MASKS,
    ),
    masked(
        "bidirectional_sequences",
        K.Bidirectional(K.GRU(2, return_sequences=True)),
        pad_start=True,
        reference=HANDS_ON_MASKS,
    ),
    masked(
        "batch_normalization",
        K.BatchNormalization(momentum=0.5),
        K.LayerNormalization(),
        K.GlobalAveragePooling1D(),
    ),
    masked("group_normalization", K.GroupNormalization(2)),
    masked(
        "activations",
        K.LeakyReLU(),
        K.PReLU(),
        K.ReLU(),
        K.ELU(),
        K.Activation("tanh"),
        K.GaussianNoise(0.0),
        K.SpatialDropout1D(0.0),
    ),
    masked("rescaling", K.Rescaling(2.0)),
    masked("normalization", K.Normalization(mean=0.5, variance=2.0)),
    masked("convolution", K.Conv1D(3, 2, padding="same"), K.GlobalAveragePooling1D()),
    masked("global_max_pooling", K.GlobalMaxPooling1D()),
    masked("time_distributed", K.TimeDistributed(K.Dense(3)), reference=HANDS_ON_MASKS),
    masked(
        "nested_model", K.Sequential([K.Dense(3), K.SimpleRNN(3, return_sequences=True)]), reference=HANDS_ON_MASKS
    ),
    masked("lambda", K.Lambda(Function(lambda x: x * 2.0, "|x| x * 2.0"))),
    # On JAX the mask does not reach the metrics.
    masked(
        "loss_and_metrics",
        K.GRU(3, return_sequences=True),
        loss=K.SparseCategoricalCrossentropy(from_logits=True),
        targets="class_id",
        metrics=["accuracy"],
        reference="3.15 tensorflow",
    ),
    masked(
        "sample_weight",
        sample_weight=(5,),
        metrics=["mae"],
        compile={"weighted_metrics": ["mse"]},
        reference="3.16 tensorflow",
    ),
    masked_merge("add", K.Add()),
    masked_merge("add_unmasked", K.Add(), K.Embedding(9, 4)),
    masked_merge("multiply", K.Multiply()),
    masked_merge("multiply_unmasked", K.Multiply(), K.Embedding(9, 4)),
    masked_merge("maximum", K.Maximum()),
    masked_merge("concatenate", K.Concatenate()),
    masked_merge("concatenate_unmasked", K.Concatenate(), K.Embedding(9, 4)),
    masked_merge("concatenate_steps", K.Concatenate(axis=1), K.Embedding(9, 4)),
    *(masked_pair(name.lower(), getattr(K, name)()) for name in ("Average", "Multiply", "Minimum", "Concatenate")),
    masked_graph(
        "attention",
        {"y": (K.MultiHeadAttention(2, 2), ("words", "words"), {"use_causal_mask": True})},
        pad_start=True,
    ),
    masked_graph(
        "attention_values",
        {"y": (K.MultiHeadAttention(2, 2), ("queries", "words"))},
        other_inputs={"queries": (3, 2)},
    ),
    masked_graph(
        "initial_state",
        {"y": (K.GRU(3, return_sequences=True), "words", {"initial_state": Name("start")})},
        other_inputs={"start": (3,)},
        pad_start=True,
        reference=HANDS_ON_MASKS,
    ),
]

GRAPHS = [
    merged(f"merge_{name.lower()}", getattr(K, name)())
    for name in "Add Subtract Multiply Average Maximum Concatenate".split()
] + [
    merged("merge_dot", K.Dot(1)),
    Case(
        "residual_block",
        IMAGE,
        {
            "stem": (K.Conv2D(4, 3, padding="same"), "x"),
            "conv": (K.Conv2D(4, 3, padding="same", use_bias=False), "stem"),
            "norm": (K.BatchNormalization(), "conv"),
            "joined": (K.Add(), ["stem", "norm"]),
            "active": (K.ReLU(), "joined"),
            "y": (K.GlobalAveragePooling2D(), "active"),
        },
    ),
    Case(
        "transformer_block",
        SERIES,
        {
            "tokens": (K.Dense(8), "x"),
            "attended": (K.MultiHeadAttention(2, 4), ("tokens", "tokens")),
            "joined": (K.Add(), ["tokens", "attended"]),
            "norm": (K.LayerNormalization(epsilon=1e-6), "joined"),
            "y": (K.Dense(3, activation="gelu"), "norm"),
        },
    ),
    merged("merge_minimum", K.Minimum()),
    merged("merge_dot_sequences", K.Dot((2, 2)), (3, 2)),
    merged("merge_dot_normalized", K.Dot(1, normalize=True), (3, 2)),
    Case(
        "merge_broadcast",
        SERIES,
        {"gate": (K.Dense(3), "row"), "y": (K.Multiply(), ["x", "gate"])},
        other_inputs={"row": ROW},
    ),
    Case(
        "shared_layers",
        ROW,
        {
            "a": (Name("encoder"), "x"),
            "b": (Name("encoder"), "other"),
            "gap": (K.Subtract(), ["a", "b"]),
            "y": (K.Dense(2), "gap"),
        },
        other_inputs={"other": ROW},
        shared={"encoder": K.Dense(3, activation="tanh", kernel_regularizer=K.L2(0.05))},
    ),
    Case(
        "shared_batch_normalization",
        ROW,
        [Name("norm"), K.Dense(6), Name("norm")],
        shared={"norm": K.BatchNormalization(momentum=0.5)},
    ),
    between(
        "nested_models",
        ROW,
        K.Sequential(
            [K.Dense(3), K.BatchNormalization(), K.Sequential([K.Dense(5), K.BatchNormalization()]), K.Dense(3)]
        ),
        K.BatchNormalization(),
    ),
    between(
        "nested_frozen_model",
        ROW,
        K.Sequential([K.Dense(3, trainable=False), K.BatchNormalization(trainable=False), K.Dense(5)]),
    ),
    Case(
        "uneven_branches",
        ROW,
        {
            "near": (K.Dense(2), "x"),
            "side": (K.Dense(3), "other"),
            "far": (K.Dense(4), "x"),
            "farther": (K.Dense(5), "far"),
            "both": (K.Concatenate(), ["side", "farther", "near"]),
            "y": (K.Dense(1, name="late"), "both"),
            "early": (K.Dense(6, name="early"), "far"),
        },
        other_inputs={"other": (2,)},
        outputs="early y",
    ),
    between(
        "lambda",
        SERIES,
        K.Lambda(Function(lambda x: ops.tanh(x) * x - ops.mean(x, 0), "|x| x.tanh() * x - x.mean(0)")),
    ),
]

CASES = SCENARIOS + ACTIVATIONS + IMAGES + NORMALIZATIONS + SEQUENCES + ATTENTION + MASKS + GRAPHS
