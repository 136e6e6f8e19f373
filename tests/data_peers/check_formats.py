"""Files that NumPy, pandas, Polars, safetensors and Pillow write are read alike, and they read ours."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np
import pandas as pd
import polars
from PIL import Image
from safetensors.numpy import load_file, save_file

NNSCRIPT = Path(sys.argv[1]).resolve()
RANDOM = np.random.default_rng(0)
READ_AS = {"b1": "?", "u1": "u1", "f2": "f2", "f4": "f4", "f8": "f4"} | {
    code: "i4" for code in ("i1", "u2", "i2", "u4", "i4", "u8", "i8")
}


def run(script: str) -> None:
    outcome = subprocess.run([NNSCRIPT, "--quiet", "-e", script], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr


def evaluate(expressions: list[str]) -> list[Any]:
    """Each expression's tensor, by way of an .npz file."""
    entries = ", ".join(f"t{index}: {expression}" for index, expression in enumerate(expressions))
    run(f'save("out.npz", #{{ {entries} }})')
    with np.load("out.npz") as arrays:
        return [arrays[f"t{index}"] for index in range(len(expressions))]


def check_numpy() -> int:
    arrays: dict[str, Any] = {}
    orders: list[Literal["C", "F"]] = ["C", "F"]
    shapes = [(), (0, 3), (7,), (5, 1, 3), (130, 2, 3, 50)]
    for code, endian, order, shape in itertools.product(READ_AS, "<>", orders, shapes):
        low = 0 if code[0] in "ub" else -100
        values = np.array(RANDOM.uniform(low, 100, shape).round(1)).astype(endian + code, order=order)
        arrays[f"a{len(arrays)}"] = values
    for index, (name, values) in enumerate(arrays.items()):
        with open(f"{name}.npy", "wb") as file:
            np.lib.format.write_array(file, values, version=[(1, 0), (2, 0), (3, 0)][index % 3])
    np.savez("plain.npz", **arrays)
    np.savez_compressed("packed.npz", **arrays)
    run("""save("from_plain.npz", load("plain.npz")); let all = load("packed.npz"); save("from_packed.npz", all);
        for name in all.keys() { save(`out_${name}.npy`, load(`${name}.npy`)); }""")
    with np.load("from_plain.npz") as plain, np.load("from_packed.npz") as packed:
        for name, values in arrays.items():
            expected = values.astype(READ_AS[values.dtype.str[1:]])
            for ours in (np.load(f"out_{name}.npy"), plain[name], packed[name]):
                np.testing.assert_array_equal(ours, expected, strict=True)
    return len(arrays)


def check_safetensors() -> int:
    tensors = {code: RANDOM.uniform(0, 100, (3, 4)).astype(code) for code in READ_AS}
    tensors["bf"] = RANDOM.normal(size=(5,)).astype(ml_dtypes.bfloat16)
    save_file(tensors, "in.safetensors", metadata={"format": "np"})
    run('save("out.safetensors", load("in.safetensors"))')
    ours = load_file("out.safetensors")
    for name, values in tensors.items():
        np.testing.assert_array_equal(ours[name], values.astype(READ_AS.get(name, values.dtype)), strict=True)
    return len(tensors)


def check_pandas() -> int:
    moments = pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(0, 10**7, 300), unit="s")
    frame = pd.DataFrame(
        {
            "Größe": RANDOM.normal(size=300) * 10.0 ** RANDOM.integers(-8, 8, 300),
            "count": RANDOM.integers(-(10**6), 10**6, 300),
            "flag": RANDOM.random(300) < 0.5,
            "when": moments,
            "note": RANDOM.choice(["Köln", 'a "b", c; d', "two\nlines", "tab\there"], 300),
        }
    )
    frame.loc[::7, "Größe"] = np.nan
    days = (frame["when"] - pd.Timestamp("2024-01-01")) / pd.Timedelta(days=1)
    notes = frame["note"].astype("category").cat.codes
    expected = np.column_stack([frame["Größe"], frame["count"], frame["flag"], days, notes]).astype("f4")
    dialects = itertools.product(
        [(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ",")],
        ["utf-8", "utf-8-sig", "utf-16", "cp1252"],
        [("\n", "", None, ""), ("\r\n", "NA", "%d/%m/%Y %H:%M:%S", ".gz"), ("\n", "NaN", "%b %d, %Y %r", "")],
    )
    expressions: list[str] = []
    for (sep, decimal), encoding, (end, missing, dates, packed) in dialects:
        name = f"t{len(expressions)}.csv{packed}"
        frame.to_csv(
            name,
            sep=sep,
            decimal=decimal,
            encoding=encoding,
            lineterminator=end,
            na_rep=missing,
            date_format=dates,
        )
        expressions.append(f"""{{ let t = read_csv("{name}").parse_dates("when", #{{ origin: "2024-01-01" }});
            t.with_column("note", t.encode("note").ids).drop("index").to_tensor() }}""")
    for ours in evaluate(expressions):
        np.testing.assert_array_equal(ours, expected, strict=True)
    run('write_csv("out.csv", read_csv("t0.csv").select(["größe", "count", "note"]))')
    back = pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(back, frame[["Größe", "count", "note"]], rtol=1e-14, atol=0)
    return len(expressions)


def check_text_arrays() -> int:
    words = np.array([["Köln", ""], ["a b", "𝄞"]])
    arrays: dict[str, Any] = {
        "words": words,
        "swapped": words.astype(">U9"),
        "bytes": np.char.encode(words, "utf-8"),
    }
    np.savez_compressed("words.npz", **arrays)
    run('save("out.npz", load("words.npz"))')
    with np.load("out.npz") as ours:
        for name in arrays:
            np.testing.assert_array_equal(ours[name], words, strict=True)
    return len(arrays)


def check_parquet() -> int:
    rows = 30_000
    frame = pd.DataFrame(
        {
            "id": RANDOM.integers(2**60, 2**62, rows),
            "small": pd.array(RANDOM.integers(0, 200, rows), "UInt8"),
            "size": RANDOM.normal(size=rows),
            "city": pd.Categorical(RANDOM.choice(["Köln", "a, b", "two\nlines"], rows)),
            "note": [f"note {row}" for row in range(rows)],
            "at": pd.Timestamp("1960-01-01") + pd.to_timedelta(RANDOM.integers(0, 10**10, rows), unit="s"),
        }
    )
    for step, name in enumerate(("small", "size", "city", "at"), 5):
        frame.loc[::step, name] = None
    names = []
    for compression, version in itertools.product((None, "snappy", "gzip", "zstd", "lz4"), ("1.0", "2.0")):
        names.append(f"{compression}{version}.parquet")
        options: dict[str, Any] = {
            "compression": compression,
            "data_page_version": version,
            "data_page_size": 4000,
        }
        frame.to_parquet(
            names[-1], row_group_size=11_000, use_deprecated_int96_timestamps=version == "1.0", **options
        )
    polars.from_pandas(frame).write_parquet("polars.parquet")
    for name in [*names, "polars.parquet"]:
        run(f'write_csv("out.csv", load("{name}"))')
        back = pd.read_csv("out.csv", parse_dates=["at"]).astype(frame.dtypes)
        pd.testing.assert_frame_equal(back, frame, check_exact=True)
    return len(names) + 1


def picture() -> Image.Image:
    """Smooth, as photographs are, with odd sides."""
    coarse = Image.fromarray(RANDOM.integers(0, 256, (5, 7, 4), dtype="u1"))
    return Image.merge("RGBA", [band.resize((75, 53), Image.Resampling.BICUBIC) for band in coarse.split()])


def check_pillow() -> int:
    image = picture()
    # Each case is an expression, Pillow's pixels, and how far one of ours may be from them.
    cases: list[tuple[str, Any, int]] = []
    files: list[tuple[str, str, dict[str, Any]]] = [
        *[("png", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        *[("jpg", "RGB", {"subsampling": s, "progressive": p}) for s in (0, 1, 2) for p in (False, True)],
        ("jpg", "RGB", {"restart_marker_rows": 1, "optimize": True, "comment": b"note"}),
        ("jpg", "RGB", {"keep_rgb": True}),
        ("jpg", "L", {}),
        ("jpg", "CMYK", {}),
        *[("bmp", mode, {}) for mode in ("1", "L", "P", "RGB")],
        *[("gif", mode, {"interlace": interlace}) for mode in ("L", "RGB") for interlace in (False, True)],
        *[("webp", mode, {"lossless": lossless}) for mode in ("RGB", "RGBA") for lossless in (False, True)],
    ]
    for index, (extension, mode, options) in enumerate(files):
        name = f"i{index}.{extension}"
        image.convert(mode).save(name, **options)
        for ours, theirs in (("grayscale", "L"), ("rgb", "RGB"), ("rgba", "RGBA")):
            # JPEG leaves a decoder some freedom in rounding and in upsampling the colours.
            slack = 4 if extension == "jpg" else 0
            cases.append((f'load_img("{name}", "{ours}")', Image.open(name).convert(theirs), slack))
    for height, width in ((53, 75), (16, 16), (31, 100), (200, 9)):
        for method, slack in (("nearest", 0), ("bilinear", 1)):
            resized = Image.open("i4.png").resize((width, height), Image.Resampling[method.upper()])
            cases.append((f'load_img("i4.png", "rgb", [{height}, {width}], "{method}")', resized, slack))
    for (expression, theirs, slack), ours in zip(cases, evaluate([case[0] for case in cases]), strict=True):
        np.testing.assert_allclose(ours, np.atleast_3d(theirs).astype(int), atol=slack, err_msg=expression)

    run("""save_img("out.png", load_img("i5.png", "rgba"), #{ scale: false });
        save_img("out.jpg", load_img("i4.png"), #{ scale: false, quality: 100 });""")
    np.testing.assert_array_equal(Image.open("out.png"), image)
    np.testing.assert_allclose(Image.open("out.jpg"), np.array(image.convert("RGB"), int), atol=4)
    return len(cases)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for check in (
            check_numpy,
            check_safetensors,
            check_text_arrays,
            check_pandas,
            check_parquet,
            check_pillow,
        ):
            print(f"{check.__name__}: {check()} cases agree")
