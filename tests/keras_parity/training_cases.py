"""Optimizers, losses, metrics, callbacks and the options of `fit`."""

from typing import Any

from keras import ops

from recorder import Call, Case, Function, K, Value

ROW, SERIES = (6,), (7, 3)
HIDDEN = K.Dense(5, activation="tanh")
SCORES = [HIDDEN, K.Dense(3)]
PROBABILITIES = [HIDDEN, K.Dense(3, activation="softmax")]
PROBABILITY = [HIDDEN, K.Dense(1, activation="sigmoid")]
LABELS = [HIDDEN, K.Dense(3, activation="sigmoid")]


def trained_with(name: str, optimizer: Call) -> Case:
    return Case(f"optimizer_{name}", ROW, SCORES, optimizer=optimizer, fit={"epochs": 3})


def two_heads(name: str, loss: Value, **settings: Value) -> Case:
    nodes: dict[str, tuple[Any, ...]] = {
        "both": (K.Concatenate(), ["x", "other"]),
        "hidden": (HIDDEN, "both"),
        "price": (K.Dense(1, name="price"), "hidden"),
        "kind": (K.Dense(3, activation="softmax", name="kind"), "hidden"),
    }
    return Case(
        name,
        ROW,
        nodes,
        loss,
        targets="real class_id",
        other_inputs={"other": (2,)},
        outputs="price kind",
        **settings,
    )


def monitored(name: str, callback: Call) -> Case:
    """The targets are noise, so the validation loss soon stops improving."""
    return Case(
        name,
        ROW,
        SCORES,
        metrics=["mae"],
        samples=15,
        fit={"epochs": 12, "validation_split": 0.3, "callbacks": [callback]},
    )


def largest_error(y_true: Value, y_pred: Value) -> Value:
    return ops.max(ops.abs(y_true - y_pred), -1)


def pinball(y_true: Value, y_pred: Value) -> Value:
    return ops.mean(ops.maximum(0.8 * (y_true - y_pred), 0.2 * (y_pred - y_true)), -1)


def root_of_mean(y_true: Value, y_pred: Value) -> Value:
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


LARGEST_ERROR = Function(largest_error, '#{ name: "largest_error", function: |y, p| (y - p).abs().max(-1) }')
PINBALL = Function(pinball, "|y, p| maximum(0.8 * (y - p), 0.2 * (p - y)).mean(-1)")
ROOT_OF_MEAN = Function(root_of_mean, "|y, p| (y - p).square().mean().sqrt()")

OPTIMIZERS = [
    trained_with("sgd_momentum", K.SGD(learning_rate=0.05, momentum=0.9)),
    trained_with("adam", K.Adam(learning_rate=0.02)),
    trained_with("adam_amsgrad", K.Adam(learning_rate=0.02, beta_2=0.9, amsgrad=True)),
    trained_with("adamw", K.AdamW(learning_rate=0.02, weight_decay=0.3)),
    trained_with("rmsprop", K.RMSprop(learning_rate=0.01)),
    trained_with("rmsprop_centered", K.RMSprop(learning_rate=0.01, momentum=0.5, centered=True)),
    trained_with("adagrad", K.Adagrad(learning_rate=0.1)),
    trained_with("clipnorm", K.SGD(learning_rate=0.1, clipnorm=0.2)),
    trained_with("clipvalue", K.SGD(learning_rate=0.1, clipvalue=0.05)),
    trained_with("global_clipnorm", K.SGD(learning_rate=0.1, global_clipnorm=0.3)),
    trained_with("exponential_decay", K.SGD(learning_rate=K.ExponentialDecay(0.2, 2, 0.5, staircase=True))),
    trained_with("inverse_time_decay", K.SGD(learning_rate=K.InverseTimeDecay(0.2, 1, 0.5))),
    trained_with(
        "cosine_decay_warmup", K.SGD(learning_rate=K.CosineDecay(0.01, 5, warmup_target=0.2, warmup_steps=3))
    ),
    trained_with(
        "piecewise_constant_decay", K.SGD(learning_rate=K.PiecewiseConstantDecay([2, 5], [0.2, 0.1, 0.01]))
    ),
    trained_with("polynomial_decay", K.Adam(learning_rate=K.PolynomialDecay(0.05, 6, 0.01, power=2.0))),
    trained_with("cosine_decay_alpha", K.RMSprop(learning_rate=K.CosineDecay(0.02, 6, alpha=0.2))),
    trained_with(
        "weight_decay_momentum",
        K.SGD(
            learning_rate=K.ExponentialDecay(0.1, 3, 0.5),
            momentum=0.8,
            nesterov=True,
            weight_decay=0.2,
            clipnorm=0.5,
        ),
    ),
]

OBJECTIVES = [
    Case("loss_mae", ROW, SCORES, "mae", metrics=["mse", K.RootMeanSquaredError(), K.R2Score()]),
    Case("loss_huber", ROW, SCORES, K.Huber(delta=0.5), metrics=["mae"]),
    Case(
        "loss_binary_crossentropy",
        ROW,
        PROBABILITY,
        "binary_crossentropy",
        targets="binary",
        samples=23,
        metrics=["accuracy", K.Precision(), K.Recall(), K.AUC()],
    ),
    Case("loss_binary_crossentropy_logits", ROW, SCORES, K.BinaryCrossentropy(from_logits=True), targets="binary"),
    Case(
        "loss_label_smoothing",
        ROW,
        SCORES,
        K.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
        targets="one_hot",
        metrics=[K.TopKCategoricalAccuracy(k=2)],
    ),
    Case(
        "loss_sparse_crossentropy",
        ROW,
        PROBABILITIES,
        "sparse_categorical_crossentropy",
        targets="class_id",
        metrics=["accuracy"],
    ),
    Case(
        "loss_sparse_crossentropy_per_step",
        SERIES,
        SCORES,
        K.SparseCategoricalCrossentropy(from_logits=True),
        targets="class_id",
        metrics=["accuracy"],
    ),
    Case("loss_kl_divergence", ROW, PROBABILITIES, "kl_divergence", targets="one_hot"),
    Case("loss_poisson", ROW, [HIDDEN, K.Dense(2, activation="softplus")], "poisson", targets="positive"),
    Case(
        "fit_class_weight",
        ROW,
        PROBABILITIES,
        "sparse_categorical_crossentropy",
        targets="class_id",
        fit={"class_weight": {0: 0.5, 1: 2.0, 2: 1.0}},
    ),
    Case(
        "regularizers", ROW, [K.Dense(5, kernel_regularizer=K.L2(0.05), bias_regularizer=K.L1(0.02)), K.Dense(3)]
    ),
    Case(
        "frozen_layers",
        ROW,
        [K.Dense(5), K.Dense(5, trainable=False), K.BatchNormalization(trainable=False), K.Dense(3)],
    ),
    Case(
        "regularizers_elsewhere",
        (5,),
        [
            K.Embedding(9, 3, embeddings_regularizer=K.L1L2(0.01, 0.02)),
            K.Conv1D(3, 2, kernel_regularizer="l2", bias_regularizer="l1"),
            K.LayerNormalization(gamma_regularizer=K.L2(0.03)),
            K.Bidirectional(
                K.LSTM(2, kernel_regularizer=K.L1(0.01), recurrent_regularizer=K.L2(0.05), bias_regularizer="l2")
            ),
            K.Dense(2, kernel_regularizer="l2", trainable=False),
        ],
        tokens=9,
    ),
    Case("loss_custom", ROW, SCORES, PINBALL, metrics=[LARGEST_ERROR], sample_weight=()),
    Case("loss_custom_scalar", ROW, SCORES, ROOT_OF_MEAN),
    Case(
        "loss_binary_smoothing",
        ROW,
        LABELS,
        K.BinaryCrossentropy(label_smoothing=0.2),
        targets="binary",
        metrics=["accuracy", "binary_accuracy", "binary_crossentropy", K.AUC(), K.Precision(0.4)],
    ),
    Case(
        "metrics_on_logits",
        ROW,
        [HIDDEN, K.Dense(1)],
        K.BinaryCrossentropy(from_logits=True),
        targets="binary",
        samples=23,
        # Keras's "accuracy" cuts logits at 0.5, and ours at 0.
        metrics=[K.BinaryAccuracy(name="accuracy"), K.BinaryAccuracy(threshold=0.0), K.AUC(from_logits=True)],
    ),
    Case(
        "metrics_by_name",
        ROW,
        PROBABILITY,
        "binary_crossentropy",
        targets="binary",
        samples=23,
        metrics=[
            "acc",
            "AUC",
            "precision",
            "Recall",
            "mean_absolute_error",
            "MeanSquaredError",
            K.AUC(50, "PR", name="pr"),
        ],
    ),
    Case(
        "metrics_as_classes",
        ROW,
        PROBABILITIES,
        "sparse_categorical_crossentropy",
        targets="class_id",
        metrics=[
            K.SparseCategoricalAccuracy(name="right"),
            K.SparseTopKCategoricalAccuracy(2),
            K.SparseCategoricalCrossentropy(),
        ],
    ),
    Case(
        "metrics_of_regression",
        ROW,
        SCORES,
        "mape",
        K.Adam(0.01),
        ["mape", "MSE", K.MeanAbsoluteError(name="error"), "root_mean_squared_error"],
        "positive",
    ),
]

FITTING = [
    Case(
        "fit_sample_weight",
        ROW,
        SCORES,
        sample_weight=(),
        metrics=["mae"],
        compile={"weighted_metrics": ["mae", K.RootMeanSquaredError(), K.R2Score()]},
        samples=15,
        fit={"validation_split": 0.3},
    ),
    Case(
        "fit_sample_weight_per_step",
        SERIES,
        PROBABILITIES,
        "categorical_crossentropy",
        targets="one_hot",
        sample_weight=(7,),
        compile={"weighted_metrics": ["accuracy"]},
    ),
    Case(
        "fit_sample_weight_binary",
        ROW,
        PROBABILITY,
        "binary_crossentropy",
        targets="binary",
        samples=23,
        sample_weight=(),
        compile={"weighted_metrics": ["accuracy", K.Precision(), K.AUC()]},
    ),
    Case(
        "fit_class_weight_one_hot",
        ROW,
        PROBABILITIES,
        "categorical_crossentropy",
        targets="one_hot",
        samples=23,
        compile={"weighted_metrics": ["accuracy"]},
        fit={"class_weight": {0: 0.5, 1: 3.0, 2: 1.0}, "validation_split": 0.2},
    ),
    Case(
        "fit_class_weight_binary",
        ROW,
        PROBABILITY,
        "binary_crossentropy",
        targets="binary",
        fit={"class_weight": {0: 0.5, 1: 3.0}},
    ),
    Case(
        "fit_initial_epoch",
        ROW,
        SCORES,
        fit={
            "epochs": 5,
            "initial_epoch": 2,
            "callbacks": [
                K.LearningRateScheduler(Function(lambda epoch, rate: rate / epoch, "|epoch, rate| rate / epoch"))
            ],
        },
    ),
    Case(
        "train_on_batch",
        ROW,
        [HIDDEN, K.BatchNormalization(), K.Dense(3)],
        optimizer=K.Adam(0.02),
        metrics=["mae"],
        batch_by_batch=True,
    ),
    Case(
        "timeseries_windows",
        (3, 2),
        [K.Flatten(), K.Dense(2)],
        samples=23,
        windows={"sequence_length": 3, "batch_size": 4},
    ),
    Case(
        "timeseries_windows_strided",
        (3, 2),
        [K.Flatten(), K.Dense(2)],
        samples=31,
        windows={
            "sequence_length": 3,
            "sequence_stride": 3,
            "sampling_rate": 2,
            "batch_size": 4,
            "start_index": 2,
            "end_index": 28,
        },
    ),
    two_heads(
        "outputs_in_order",
        ["mse", "sparse_categorical_crossentropy"],
        metrics=[["mae"], ["accuracy"]],
        compile={"loss_weights": [0.3, 2.0]},
        samples=23,
        fit={"validation_split": 0.2},
    ),
    two_heads(
        "outputs_by_name",
        {"kind": "sparse_categorical_crossentropy", "price": K.Huber()},
        metrics={"kind": ["accuracy"], "price": ["mae", "mse"]},
        compile={"loss_weights": {"kind": 0.5, "price": 1.5}},
    ),
    two_heads(
        "outputs_sample_weight",
        ["mae", "sparse_categorical_crossentropy"],
        metrics=[["mse"], ["accuracy"]],
        compile={"weighted_metrics": [["mse"], ["sparse_categorical_accuracy"]]},
        sample_weight=(),
    ),
    monitored("early_stopping", K.EarlyStopping(patience=2, min_delta=0.02, restore_best_weights=True)),
    monitored("early_stopping_baseline", K.EarlyStopping("val_mae", patience=3, baseline=0.1, start_from_epoch=2)),
    monitored(
        "reduce_on_plateau", K.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=0.05, cooldown=2, min_lr=0.02)
    ),
]

CASES = OPTIMIZERS + OBJECTIVES + FITTING
