"""The other kinds of attention, and the layers that transformers are built from."""

from typing import Any

from keras import ops
from layer_cases import ROW, SERIES, between, masked, masked_graph

from recorder import Call, Case, Function, K, Name, Value


def attending(name: str, layer: Call, inputs: Value, **options: Value) -> Case:
    nodes: dict[str, tuple[Any, ...]] = {
        "query": (K.Dense(4), "x"),
        "value": (K.Dense(4), "memory"),
        "key": (K.Dense(4, activation="tanh"), "memory"),
        "mixed": (layer, inputs, options),
        "y": (K.Dense(2), "mixed"),
    }
    if "key" not in inputs:
        del nodes["key"]
    return Case(name, SERIES, nodes, other_inputs={"memory": (5, 2)})


def over_padding(name: str, layer: Call, inputs: Value, **options: Value) -> Case:
    return masked_graph(name, {"mixed": (layer, inputs, options), "y": (K.Dense(2), "mixed")})


ABOVE_TWO = K.Lambda(Function(lambda x: ops.greater(x, 2), "|x| x > 2"))

ATTENTION = [
    attending("attention_luong", K.Attention(), ["query", "value"]),
    attending(
        "attention_luong_scaled", K.Attention(use_scale=True), ["query", "value", "key"], use_causal_mask=True
    ),
    attending("attention_luong_concat", K.Attention(use_scale=True, score_mode="concat"), ["query", "value"]),
    attending("attention_additive", K.AdditiveAttention(), ["query", "value", "key"]),
    attending("attention_grouped", K.GroupQueryAttention(3, 6, 2), ("query", "value", "key")),
    over_padding("luong", K.Attention(), ["words", "words"]),
    over_padding("additive", K.AdditiveAttention(use_scale=False), ["words", "words"], use_causal_mask=True),
    over_padding(
        "grouped", K.GroupQueryAttention(2, 4, 1, use_bias=False), ("words", "words"), use_causal_mask=True
    ),
    masked_graph(
        "explicitly",
        {
            "kept": (ABOVE_TWO, "x"),
            "mean": (K.GlobalAveragePooling1D(), "words", {"mask": Name("kept")}),
            "y": (K.Dense(2), "mean"),
        },
    ),
    masked_graph(
        "softmax",
        {
            "kept": (ABOVE_TWO, "x"),
            "flat": (K.Flatten(), "words"),
            "logits": (K.Dense(5), "flat"),
            "chances": (K.Softmax(), "logits", {"mask": Name("kept")}),
            "y": (K.Lambda(Function(lambda x: x * 2, "|x| x * 2")), "chances"),
        },
    ),
]

OTHERS = [
    between("einsum_dense", SERIES, K.EinsumDense("abc,cde->abde", (None, 2, 3), "tanh", "de")),
    between("einsum_dense_by_step", SERIES, K.EinsumDense("abc,bcd->abd", (7, 3), bias_axes="b")),
    between("einsum_dense_elided", (3, 2, 5), K.EinsumDense("...x,xy->...y", 6, bias_axes="y")),
    between("einsum_dense_elided_right", (3, 2, 5), K.EinsumDense("ab...,bc->ac...", 5, bias_axes="c")),
    between("rms_normalization", SERIES, K.RMSNormalization()),
    between("rms_normalization_axes", SERIES, K.RMSNormalization(axis=[-2, -1], epsilon=0.1)),
    between("unit_normalization", SERIES, K.UnitNormalization(axis=[1, 2])),
    masked("identity", K.Identity(), K.UnitNormalization(), K.GlobalAveragePooling1D()),
    between("activation_hard_silu", ROW, K.Rescaling(4.0), K.Activation("hard_silu")),
    between("activation_log_sigmoid", ROW, K.Dense(3, activation="hard_tanh"), K.Activation("log_sigmoid")),
    between("activation_as_layer", ROW, K.Dense(3, activation=K.LeakyReLU(0.1))),
    between(
        "activity_regularizer",
        SERIES,
        K.Conv1D(3, 2, activity_regularizer=K.L1L2(0.01, 0.02)),
        K.LSTM(3, activity_regularizer=K.L2(0.1)),
    ),
    Case(
        "constraints",
        ROW,
        [
            K.Dense(5, kernel_constraint=K.MaxNorm(0.5), bias_constraint=K.NonNeg()),
            K.Dense(4, kernel_constraint=K.UnitNorm(axis=1)),
            K.Dense(2, kernel_constraint=K.MinMaxNorm(1.5, 2.0, rate=0.5)),
        ],
    ),
]

CASES = ATTENTION + OTHERS
