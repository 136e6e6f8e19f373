"""What the checks against other frameworks share. Each takes the path of the `nnscript` command."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
RECORDINGS = ROOT / "tests" / "keras_parity"

Array = NDArray[Any]
Check = Callable[[Path], None]


def nnscript(folder: Path, script: str, *arguments: str) -> list[Any]:
    """Runs a script in `folder`, which must not fail or warn, and gives each line that it prints as JSON."""
    (folder / "script.rhai").write_text(script)
    command = [str(Path(sys.argv[1]).resolve()), "--quiet", "script.rhai", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != 0 or ".keras: " in done.stderr or ".h5: " in done.stderr:
        raise AssertionError(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_close(actual: list[Any], expected: list[Any], tolerance: float = 2e-5) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = np.asarray(ours, "float64"), np.asarray(theirs, "float64")
        assert ours.shape == theirs.shape, f"the shapes are {ours.shape} and {theirs.shape}"
        np.testing.assert_allclose(ours, theirs, rtol=10 * tolerance, atol=tolerance)


def numbered(arrays: Mapping[str, Array], name: str) -> list[Array]:
    """The array called `name`, or those called `name.0`, `name.1` and so on."""
    count = sum(key.startswith(f"{name}.") for key in arrays)
    return [arrays[name]] if name in arrays else [arrays[f"{name}.{i}"] for i in range(count)]


def run_all(what: str, checks: Mapping[str, Check]) -> None:
    """Runs each check, or those named after the command, in a folder of its own."""
    names, failed = sys.argv[2:] or list(checks), []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                checks[name](Path(folder))
            except Exception as error:
                print(f"{name}: {str(error).strip()[:700]}\n", flush=True)
                failed.append(name)
    print(f"{what}: {len(names) - len(failed)} of {len(names)} passed")
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)
