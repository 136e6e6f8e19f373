"""Records what Keras gives for single expressions, and writes a script that checks each of them."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np
from safetensors.numpy import save_file  # type: ignore[import-not-found, unused-ignore]

from recorder import Array, Value, numbered, to_keras, to_rhai


class ListsAsTuples(ast.NodeTransformer):
    """JAX wants axes as tuples, which Rhai cannot spell."""

    def visit_List(self, node: ast.List) -> ast.Tuple:
        return ast.Tuple([self.visit(item) for item in node.elts], ast.Load())


@dataclass
class Expression:
    """A function of the recording's inputs. Unless `rhai` is given, `python` reads the same in Rhai."""

    python: str
    rhai: str = ""

    @property
    def script(self) -> str:
        return self.rhai or self.python.replace("None", "()").replace("True", "true")


@dataclass
class Functions:
    """Expressions over `keras.ops`. The gradient of each is recorded for the input `x`."""

    name: str
    inputs: dict[str, Array]
    expressions: list[Expression]
    reference: str = "3.16 jax"

    def evaluate(self, expression: Expression, x: Value) -> list[Value]:
        names: dict[str, Any] = vars(keras.ops) | vars(keras.ops.image) | {"inf": np.inf}
        inputs = {name: jax.numpy.asarray(array) for name, array in self.inputs.items()}
        code = ast.unparse(ListsAsTuples().visit(ast.parse(expression.python)))
        result = eval(code, names | inputs | {"x": x})
        return list(result) if isinstance(result, (list, tuple)) else [result]

    def gradient(self, expression: Expression) -> Array:
        """Of a sum in which each element of the first result has another weight."""

        def total(x: Value) -> Value:
            first = self.evaluate(expression, x)[0].reshape(-1)
            return (first * np.cos(np.arange(first.size))).sum()

        return np.asarray(jax.grad(total)(jax.numpy.asarray(self.inputs["x"])))

    def write(self, folder: Path) -> None:
        arrays = dict(self.inputs)
        lines = [f"let {name} = recording.{name};" for name in self.inputs]
        for index, expression in enumerate(self.expressions):
            results = [np.asarray(it) for it in self.evaluate(expression, jax.numpy.asarray(self.inputs["x"]))]
            arrays |= numbered(str(index), results)
            if results[0].dtype == "float32" and np.isfinite(results[0]).all():
                arrays[f"{index}.gradient"] = self.gradient(expression)
            lines.append(f'check::function(|x| {expression.script}, recording, "{index}");')
        write(folder, self.name, arrays, lines)


@dataclass
class Preprocessing:
    """Layers that are adapted to `corpus` if there is one, and then applied to `x`."""

    name: str
    x: list[Any]
    corpus: list[Any] | None
    layers: list[Value] = field(default_factory=list)
    reference: str = "3.16 jax"

    def build(self, call: Value) -> Value:
        layer = to_keras(call, {})
        if self.corpus and not {"vocabulary", "bin_boundaries"} & set(call.options):
            layer.adapt(np.array(self.corpus))
        return layer

    def write(self, folder: Path) -> None:
        arrays = {}
        lines = [f"let x = {to_rhai(self.x)};", f"let corpus = {to_rhai(self.corpus)};"]
        for index, call in enumerate(self.layers):
            layer = self.build(call)
            arrays[str(index)] = np.asarray(layer(np.array(self.x)), "float32")
            is_adapted = self.corpus and not {"vocabulary", "bin_boundaries"} & set(call.options)
            tokens = np.array(layer.get_vocabulary()).tolist() if hasattr(layer, "get_vocabulary") else None
            arguments = [to_rhai(call), "corpus" if is_adapted else "()", "x", to_rhai(tokens)]
            lines.append(f'check::preprocessing({", ".join(arguments)}, recording, "{index}");')
        write(folder, self.name, arrays, lines)


def write(folder: Path, name: str, arrays: dict[str, Array], lines: list[str]) -> None:
    save_file({key: np.array(array, order="C") for key, array in arrays.items()}, folder / f"{name}.safetensors")
    head = ['import "../check" as check;', "", f"let recording = load(`${{script_dir()}}/{name}.safetensors`);"]
    (folder / f"{name}.rhai").write_text("\n".join(head + lines) + "\n")
