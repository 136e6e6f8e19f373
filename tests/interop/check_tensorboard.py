"""Reads the event files of a fit that crashed and was resumed with TensorBoard's own reader."""

from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common import assert_close, nnscript, run_all

SCRIPT = """
    let crash = args(#{ crash: false }).crash;
    let x = random_normal([20, 3]);
    let model = Sequential([Input([3]), Dense(5), Dense(3)]);
    model.compile(#{ optimizer: Adam(0.01), loss: "mse", metrics: ["mae"] });
    let history = model.fit(x, x, #{ epochs: 5, batch_size: 4, validation_split: 0.2, verbose: 0, callbacks: [
        TensorBoard("logs", 2, #{ update_freq: 4 }),
        BackupAndRestore("backup", 7),
        LambdaCallback(#{ on_epoch_end: |epoch, logs| if crash && epoch == 2 { throw "crash" } }),
    ] });
    print([history.loss, history.mae, history.val_loss, history.val_mae]);
    print(model.get_weights()[0].flatten().to_array());"""


def events(folder: Path) -> None:
    try:
        nnscript(folder, SCRIPT, "crash=true")
    except AssertionError as error:
        assert "crash" in str(error)
    history, kernel = nnscript(folder, SCRIPT)
    everything = {"scalars": 0, "histograms": 0}
    train, validation = (
        EventAccumulator(str(folder / "logs" / run), everything).Reload() for run in ("train", "validation")
    )
    curves = [run.Scalars(f"epoch_{name}") for run in (train, validation) for name in ("loss", "mae")]
    assert all([event.step for event in curve] == [0, 1, 2, 3, 4] for curve in curves)
    assert_close([[event.value for event in curve] for curve in curves], history, 1e-7)
    assert_close([[event.value for event in train.Scalars("epoch_learning_rate")]], [[0.01] * 5], 1e-7)
    assert [event.step for event in train.Scalars("batch_loss")] == [4, 8, 12, 16, 20]
    assert_close([[event.value for event in train.Scalars("batch_loss")]], [history[0]], 1e-7)

    histograms = train.Histograms("dense/kernel/histogram")
    assert [event.step for event in histograms] == [0, 2, 4]
    counts, edges = np.histogram(kernel, 30)
    last = histograms[-1].histogram_value
    assert_close([last.bucket, last.bucket_limit, last.sum], [counts, edges[1:], sum(kernel)], 1e-6)


if __name__ == "__main__":
    run_all("TensorBoard", {"events": events})
