"""Times the operations of eager.rhai on NumPy, and prints a JSON line for each."""

import json
from collections.abc import Callable

import numpy as np

import sizes
import workloads as w


def main() -> None:
    rng = np.random.default_rng(sizes.SEED)

    def uniform(*shape: int) -> np.ndarray:
        return rng.random(shape, dtype=np.float32)

    a, b, row, column = uniform(1000, 1000), uniform(1000, 1000), uniform(1000), uniform(1000, 1)
    images, colour, cube, small = uniform(64, 64, 64, 3), uniform(3), uniform(100, 100, 100), uniform(8, 8)
    table, flat = uniform(100_000, 64), a.ravel()
    rows, columns = rng.integers(100_000, size=10_000), rng.integers(1000, size=500)
    places = rng.integers(1_000_000, size=100_000)

    # NumPy's transposes are views, so they are copied to give what nnscript gives.
    operations: dict[str, Callable[[], np.ndarray]] = {
        "add": lambda: a + b,
        "add, 8×8": lambda: small + small,
        "multiply by a number": lambda: a * 2.0,
        "broadcast a row": lambda: a + row,
        "broadcast a column": lambda: a * column,
        "broadcast a row and a column": lambda: column + row,
        "broadcast over 3 channels": lambda: images - colour,
        "exp": lambda: np.exp(a),
        "where": lambda: np.where(a > b, a, b),
        "sum": lambda: a.sum(),
        "sum, axis 0 of 3": lambda: cube.sum(0),
        "sum, axis 1 of 3": lambda: cube.sum(1),
        "sum, axis 2 of 3": lambda: cube.sum(2),
        "sum over 3 channels": lambda: images.sum(3),
        "mean of each channel": lambda: images.mean((0, 1, 2)),
        "max, axis 0": lambda: a.max(0),
        "max, axis 1": lambda: a.max(1),
        "argmax, axis 0": lambda: a.argmax(0),
        "argmax, axis 1": lambda: a.argmax(1),
        "transpose": lambda: a.T.copy(),
        "transpose to channels first": lambda: images.transpose(0, 3, 1, 2).copy(),
        "transpose the outer axes": lambda: cube.transpose(1, 0, 2).copy(),
        "gather rows": lambda: table.take(rows, 0),
        "gather columns": lambda: a.take(columns, 1),
        "gather elements": lambda: flat.take(places),
    }
    for name, work in operations.items():
        print(json.dumps({"name": name, "shape": work().shape, "seconds": w.best_call(work)}))


if __name__ == "__main__":
    main()
