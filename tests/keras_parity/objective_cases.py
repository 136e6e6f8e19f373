"""The losses, metrics and optimizers beyond the commonest."""

from training_cases import LABELS, PROBABILITIES, PROBABILITY, ROW, SCORES, SERIES, trained_with

from recorder import Case, K

PIXELS = (4, 3, 2)

LOSSES = [
    Case("loss_binary_focal", ROW, LABELS, K.BinaryFocalCrossentropy(), targets="binary"),
    Case(
        "loss_binary_focal_balanced",
        ROW,
        SCORES,
        K.BinaryFocalCrossentropy(True, 0.3, 1.5, from_logits=True, label_smoothing=0.1),
        targets="binary",
    ),
    Case("loss_categorical_focal", SERIES, PROBABILITIES, "categorical_focal_crossentropy", targets="one_hot"),
    Case(
        "loss_categorical_focal_weighted",
        ROW,
        SCORES,
        K.CategoricalFocalCrossentropy([0.2, 1.0, 0.5], 0.5, from_logits=True, label_smoothing=0.2),
        targets="one_hot",
    ),
    Case("loss_dice", PIXELS, LABELS, K.Dice(), targets="binary"),
    Case("loss_dice_by_sample", PIXELS, LABELS, K.Dice(axis=(1, 2, 3)), targets="binary", sample_weight=()),
    Case("loss_hinge", ROW, SCORES, "hinge", targets="binary", metrics=["squared_hinge"]),
    Case("loss_squared_hinge", ROW, SCORES, K.SquaredHinge(), metrics=["hinge"]),
    Case("loss_categorical_hinge", ROW, SCORES, K.CategoricalHinge(), targets="one_hot"),
    Case("loss_cosine_similarity", SERIES, SCORES, "cosine_similarity", metrics=[K.CosineSimilarity(axis=1)]),
    Case("loss_log_cosh", ROW, SCORES, K.LogCosh()),
    Case("loss_msle", ROW, SCORES, "msle", targets="positive", metrics=[K.MeanSquaredLogarithmicError()]),
    Case(
        "loss_ignore_class",
        SERIES,
        SCORES,
        K.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1),
        targets="class_id",
        sample_weight=(7,),
    ),
]

METRICS = [
    Case(
        "metrics_confusion_counts",
        ROW,
        PROBABILITY,
        "binary_crossentropy",
        targets="binary",
        samples=23,
        metrics=[
            K.TruePositives(),
            K.FalsePositives(0.45),
            K.TrueNegatives(),
            K.FalseNegatives(),
            K.F1Score("micro", threshold=0.45),
            K.BinaryIoU(),
            K.BinaryIoU([1], 0.45, name="foreground"),
        ],
    ),
    Case(
        "metrics_f_scores",
        ROW,
        PROBABILITIES,
        "categorical_crossentropy",
        targets="one_hot",
        samples=23,
        metrics=[
            K.F1Score("macro"),
            K.FBetaScore("weighted", 2.0),
            K.FBetaScore("micro", 0.5, 0.3, name="above"),
            K.OneHotIoU(3, [0, 2]),
            K.OneHotMeanIoU(3),
        ],
    ),
    Case(
        "metrics_iou",
        PIXELS,
        PROBABILITIES,
        "sparse_categorical_crossentropy",
        targets="class_id",
        metrics=[K.MeanIoU(3, sparse_y_pred=False), K.IoU(3, [1, 2], ignore_class=0, sparse_y_pred=False)],
    ),
]

OPTIMIZERS = [
    trained_with("lion", K.Lion(learning_rate=0.01, weight_decay=0.2)),
    trained_with("nadam", K.Nadam(learning_rate=0.02)),
    trained_with("adamax", K.Adamax(learning_rate=0.02, beta_2=0.9)),
    trained_with("adadelta", K.Adadelta(learning_rate=1.0, epsilon=1e-4)),
    trained_with("lamb", K.Lamb(learning_rate=0.02, weight_decay=0.1)),
    trained_with("ema", K.Adam(learning_rate=0.02, use_ema=True, ema_momentum=0.7)),
    trained_with("ema_overwritten", K.SGD(0.1, use_ema=True, ema_momentum=0.6, ema_overwrite_frequency=4)),
    trained_with("accumulated", K.AdamW(0.02, weight_decay=0.3, clipnorm=0.3, gradient_accumulation_steps=2)),
    trained_with(
        "accumulated_schedule",
        K.SGD(K.ExponentialDecay(0.2, 2, 0.5), momentum=0.5, use_ema=True, gradient_accumulation_steps=4),
    ),
    trained_with("cosine_restarts", K.SGD(K.CosineDecayRestarts(0.2, 2, m_mul=0.5, alpha=0.1))),
    trained_with("cosine_restarts_even", K.SGD(K.CosineDecayRestarts(0.2, 4, t_mul=1.0))),
    Case("fit_validation_freq", ROW, SCORES, fit={"epochs": 5, "validation_split": 0.3, "validation_freq": 2}),
]

CASES = LOSSES + METRICS + OPTIMIZERS
