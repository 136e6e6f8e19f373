"""The resident memory that large files take: a gigabyte of CSV, and training on .npy files and on images."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

NNSCRIPT = Path(sys.argv[1]).resolve()
MB = 1e6


def peak_bytes(script: str) -> int:
    """Read while the process lives, since its resource usage would count what it was forked from."""
    command = [str(NNSCRIPT), "--quiet", "-e", f'{script}; print("done"); loop {{ sleep(1); }}']
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout is not None and child.stdout.readline() == "done\n"
        status = Path(f"/proc/{child.pid}/status").read_text()
        child.kill()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def check_csv() -> None:
    rows = np.random.default_rng(0).normal(size=(1000, 21))
    block = "".join(",".join(f"{value:.6f}" for value in row) + "\n" for row in rows)
    repeats = 10**9 // len(block)
    with open("big.csv", "w") as file:
        file.write(",".join(f"c{column}" for column in range(20)) + ",label\n")
        file.writelines(block for _ in range(repeats))
    peak = peak_bytes('let t = read_csv("big.csv"); let x = t.drop("label").to_tensor(); let y = t.label')
    os.remove("big.csv")
    tensors = 4 * rows.size * repeats
    print(f"1 GB of CSV: {peak / MB:.0f} MB resident for {tensors / MB:.0f} MB of tensors")
    assert peak < 1.2 * tensors


def check_npy() -> None:
    peaks = []
    for rows in (10**5, 10**9):
        # The files are sparse, so they take no room on the disk.
        np.lib.format.open_memmap("x.npy", "w+", "f4", (rows, 64))
        np.lib.format.open_memmap("y.npy", "w+", "i8", (rows,))
        peaks.append(
            peak_bytes("""let model = Sequential([Input([64]), Dense(1)]); model.compile("sgd", "mse");
            model.fit(dataset("x.npy", "y.npy", #{ shuffle: true }), #{ steps_per_epoch: 1000 })""")
        )
        print(f"{os.path.getsize('x.npy') / MB:,.0f} MB of .npy, shuffled: {peaks[-1] / MB:.1f} MB resident")
    assert peaks[1] < peaks[0] + 2 * MB


def check_images() -> None:
    peaks = []
    for count in (640, 6400):
        for label in "ab":
            Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
            for index in range(count // 2):
                Image.new("RGB", (160, 120), (index % 256, 0, 0)).save(f"images/{label}/{index}.jpg")
        peaks.append(
            peak_bytes("""let model = Sequential([Input([64, 64, 3]), GlobalAveragePooling2D(), Dense(1)]);
            model.compile("adam", "mse");
            model.fit(image_dataset_from_directory("images", #{ image_size: [64, 64] }))""")
        )
        print(f"{count} images: {peaks[-1] / MB:.1f} MB resident")
    # The further images would take 283 MB as tensors.
    assert peaks[1] < peaks[0] + 20 * MB


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        check_csv()
        check_npy()
        check_images()
