"""Exports the models of the Keras recordings and some more, for ONNX's checker and for onnxruntime."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file, save_file

from common import RECORDINGS, Array, Check, assert_close, nnscript, numbered, run_all

Shape = tuple[int, ...]

EVERY_OPERATION = """
    let x = Input([4]); let w = Variable(random_normal([4, 4])); let ids = x.argmax(-1);
    let model = Model(x, [
        x.matmul(w.transpose()).softmax().cumsum(1).flip(1).sort(1), x.argsort(1), x.argmin(0).sum() + ids,
        x.slice(1, 1, 4).pad([[0, 0], [1, 0]], -inf).maximum(-1).log_softmax(), one_hot(ids, 4), w[ids],
        where(x > 0, x.astype("float16"), 2), x.astype("bfloat16").astype("float32"), (x * 9).astype("int32") ** 2,
        x.variance(1), x.std(0) * x, x.min(1), x.reshape([-1, 2, 2]).argmax(1), (x <= 0.1).any(1), (x != 0).all(1),
        x.abs().sqrt().log().exp().sin().cos(), (x * 5).floor(), (x * 5).round(), -x.square() / 3, (x < 0).sum(1),
        x.take(tensor([3, -1, 0]), 1), x.tile([1, 2]), x + ones(x.shape), x[-1] + x, x.stop_gradient(),
        (x.abs() * 20).astype("uint8"), stack([x, x * 2], 1), x.argmax() + ids,
    ]);"""

# Each with the shapes of the samples that it is tried on.
OTHERS: dict[str, tuple[str, list[list[Shape]]]] = {
    "every_operation": (EVERY_OPERATION, [[(4,)]]),
    "images_of_any_size": (
        """let model = Sequential([Input([(), (), 2]), Conv2D(3, 3, 2, "same"), AveragePooling2D(3, 2, "same"),
            Conv2D(4, 1, 2, "same"), UpSampling2D(2), Conv2DTranspose(2, 3, 2, "same"), MaxPooling2D(3, 2, "same"),
            GroupNormalization(2), Cropping2D([[0, 1], [1, 0]]), DepthwiseConv2D(2, 1, "same")]);""",
        [[(16, 16, 2)], [(13, 22, 2)]],
    ),
    "sequences_of_any_length": (
        """let model = Sequential([Input([(), 3]), Conv1D(4, 3), Masking(),
            Bidirectional(LSTM(3, #{ return_sequences: true })), TimeDistributed(Dense(2)),
            Conv1D(2, 2, 1, "causal"), GRU(2)]);""",
        [[(4, 3)], [(9, 3)]],
    ),
    "two_lengths": (
        """let a = Input([(), 3]); let b = Input([(), 2]);
        let own = MultiHeadAttention(2, 2).apply(a, a, #{ use_causal_mask: true });
        let model = Model([a, b], MultiHeadAttention(2, 3).apply(own, b));""",
        [[(4, 3), (4, 2)], [(3, 3), (7, 2)]],
    ),
    "resized_images": (
        """let model = Sequential([Input([(), (), 2]), UpSampling2D(2, #{ interpolation: "bilinear" }),
            Resizing(5, 4)]);""",
        [[(4, 4, 2)], [(7, 3, 2)]],
    ),
    "open_sizes_as_numbers": (
        """let x = Input([(), 4]); let n = x.shape[1]; let table = random_normal([12, 4]);
        let model = Model(x, [
            x.sum(1) / n, eye(n) @ x, x + table[..n], x + table[-n..], x[[.., (n - 5) / 2 + 2..]], x[[.., n - 1]],
            x.reshape([x.len(), 4, n]), x.pad([[0, 0], [n % 3, 1], [0, 0]]), one_hot(x.argmax(1), n), x.sort(1),
        ]);""",
        [[(6, 4)], [(9, 4)]],
    ),
    "own_layers": (
        """let own = Layer(|shape| {
            let w = weight([shape[-1], 3]); let inner = Dense(2); let mean = weight([3], #{ trainable: false });
            |x, training| {
                if training { mean.assign(x.mean([0, 1])); }
                let cell = |h, step| { let next = tanh(step @ w + h - mean); [next, next] };
                let states = scan(cell, zeros([x.len(), 3]), x, #{ axis: 1, reverse: true })[1];
                custom_gradient(|t| [t.round(), |g| g]).call(inner.apply(states)) + x.mask.expand_dims(-1)
            }
        });
        let model = Sequential([Input([4, 3], #{ name: "series" }), Masking(), own, Dense(2, |t| t.sin())]);""",
        [[(4, 3)]],
    ),
    "strides_above_the_window": (
        """let x = Input([(), (), 2]);
        let model = Model(x, [
            Conv2D(2, 3, [8, 2], "same").apply(x), MaxPooling2D(2, 4, "same").apply(x),
            AveragePooling2D(2, 5, "same").apply(x), DepthwiseConv2D(2, 5, "same").apply(x),
        ]);""",
        [[(height, 25 - height, 2)] for height in range(8, 18)],
    ),
    "composed_operations": (
        """let x = Input([4, 6]); let ids = x.argmax(-1);
        let model = Model(x, [
            CategoryEncoding(6, "count").apply(ids), Discretization([-1, 0, 0.5]).apply(x), top_k(x, 2)[1],
            IntegerLookup(#{ vocabulary: [5, 2], num_oov_indices: 2 }).apply(ids), einsum("bij,bkj->bik", x, x),
            segment_sum(x.transpose([1, 0, 2]), tensor([1, -1, 1, 0]), 2).transpose([1, 0, 2]), x % 0.3, ids % -4,
            x.roll(1, 2).repeat(2, 1).tril(), x.prod(1), x.logsumexp(2), x.abs().log1p(), x.slice(2, 4, 0, -3),
            x.pad([[0, 0], [2, 1], [0, 0]], #{ mode: "reflect" }), take_along_axis(x, x.argsort(1), 1),
        ]);""",
        [[(4, 6)]],
    ),
    "casts": (
        """let x = Input([6]); let wild = x * tensor([1.0, 300.0, 3e9, 1e30, inf, nan]);
        let bytes = wild.astype("uint8"); let whole = wild.astype("int32");
        let model = Model(x, [
            bytes, whole / 4096, whole == 2147483647, whole.astype("uint8"), bytes + bytes, bytes - 7,
            bytes * bytes,
            wild.astype("bool"), whole.astype("bool"), isinf(wild.astype("float16")),
            wild.astype("float16").astype("uint8"),
        ]);""",
        [[(6,)]],
    ),
    "attention": (
        """let x = Input([(), 4, 2]); let pair = x.slice(2, 0, 2); let seen = x[[.., .., 0, 0]] > 0.5;
        let steps = x.sum(2).with_mask(seen);
        let model = Model(x, [
            dot_product_attention(x, pair, pair * 2, #{ is_causal: true, scale: 0.3 }),
            dot_product_attention(x, x, x, #{ mask: seen.expand_dims(1).expand_dims(1), is_causal: true }),
            GroupQueryAttention(3, 4, 2).apply(steps, steps),
        ]);""",
        [[(3, 4, 2)], [(9, 4, 2)]],
    ),
    "equal_lengths": (
        "let a = Input([(), 3]); let b = Input([(), 3]); let model = Model([a, b], a * b);",
        [[(4, 3), (4, 3)], [(2, 3), (2, 3)]],
    ),
}


def export(folder: Path, script: str, batches: list[list[Array]]) -> list[list[Array]]:
    """What onnxruntime predicts for each batch, once that has been compared with what nnscript does."""
    arrays = {f"{i}.{j}": np.ascontiguousarray(x) for i, batch in enumerate(batches) for j, x in enumerate(batch)}
    save_file(arrays, folder / "x.safetensors")
    lines = [script, 'model.export_onnx("model.onnx"); let given = load("x.safetensors");']
    for i, batch in enumerate(batches):
        inputs = ", ".join(f'given["{i}.{j}"]' for j in range(len(batch)))
        lines.append(f"let y = model.apply([{inputs}]);")
        lines.append('print(if type_of(y) == "array" { y } else { [y] }.map(|y| y.to_array()));')
    expected = nnscript(folder, "\n".join(lines))
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert all(input.shape[0] == "batch" for input in session.get_inputs())
    names = [input.name for input in session.get_inputs()]
    predictions = [session.run(None, dict(zip(names, batch, strict=True))) for batch in batches]
    for actual, ours in zip(predictions, expected, strict=True):
        assert_close(actual, ours)
    return predictions


def recorded(case: Path, folder: Path) -> None:
    recording, text = load_file(case.with_suffix(".safetensors")), case.read_text()
    inputs, is_series = numbered(recording, "x"), "check::on_windows" in text
    script = "\n".join(line for line in text.splitlines() if not line.startswith(("import", "check::")))
    weights = ", ".join(f'recording["before.{i}"]' for i in range(len(numbered(recording, "before"))))
    script += f'let recording = load("{case.with_suffix(".safetensors")}"); model.set_weights([{weights}]);'
    if is_series:
        steps = nnscript(folder, f"{script} print(model.input.shape[1]);")[0]
        inputs = [np.stack([inputs[0][start : start + steps] for start in range(4)])]
    predictions = export(folder, script, [[x[:rows] for x in inputs] for rows in (None, 1, 3)])
    if not is_series:
        assert_close(predictions[0], numbered(recording, "prediction"))


def other(script: str, samples: list[list[Shape]], folder: Path) -> None:
    rng = np.random.default_rng(0)
    batches = [
        [rng.normal(size=(rows, *shape)).astype("float32") for shape in shapes]
        for shapes in samples
        for rows in (1, 5)
    ]
    export(folder, script, batches)


def noise(folder: Path) -> None:
    """The runtime draws its own numbers, so only their distribution can be compared."""
    script = """let x = Input([1]);
        let normal = random_normal(x.shape, #{ mean: 2, stddev: 3 });
        let model = Model(x, [x + normal, x + random_int(x.shape, -1, 2)]);
        model.metadata = #{ unit: "kg" }; model.export_onnx("model.onnx");"""
    nnscript(folder, script)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    normal, whole = session.run(None, {"input": np.zeros((100_000, 1), "float32")})
    assert abs(normal.mean() - 2) < 0.1 and abs(normal.std() - 3) < 0.1
    assert set(whole.flat) == {-1, 0, 1}
    assert session.get_modelmeta().custom_metadata_map == {"metadata": '{"unit":"kg"}'}


if __name__ == "__main__":
    checks: dict[str, Check] = {
        path.stem: partial(recorded, path)
        for path in sorted(RECORDINGS.glob("cases/*.rhai"))
        if "model.compile" in path.read_text()
    }
    checks |= {name: partial(other, *details) for name, details in OTHERS.items()}
    run_all("ONNX", checks | {"noise": noise})
