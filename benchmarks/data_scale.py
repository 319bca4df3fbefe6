"""Prints the CPU time and peak memory of one epoch of `autodiff train`, as its data grows."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

WORDS = "why has my new card not arrived and what is the exchange rate for a transfer in euros today"


def write_table(folder: Path, rows: int) -> Path:
    words, choices = WORDS.split(), random.Random(0).choices
    with (folder / "data.csv").open("w") as file:
        file.write("text,label\n")
        file.writelines(f"{' '.join(choices(words, k=12))},{row % 10}\n" for row in range(rows))
    return folder / "data.csv"


def draw_pictures(folder: Path, count: int) -> Path:
    for index in range(count):
        (folder / "data" / str(index % 10)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (320, 240), index).save(folder / "data" / str(index % 10) / f"{index}.jpg")
    return folder / "data"


def measured(model: str, data: Path) -> str:
    flags = "--wrt", "classifier.*", "--new-head", "10", "--batch-size", "128", "--threads", "1", "--quiet"
    command = [sys.executable, "-m", "onnx_autodiff", "train", model, "--data", data, *flags]
    process = subprocess.Popen([*command, "-o", data.with_name("tuned.onnx")])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("autodiff train failed")
    return f"{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_model", help="a small one shows the data's part best")
    parser.add_argument("picture_model")
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000, 100_000, 1_000_000])
    parser.add_argument("--pictures", type=int, nargs="*", default=[1_000, 10_000])
    options = parser.parse_args()
    print("| Data | CPU seconds | Peak MiB |\n|---|--:|--:|", flush=True)
    cases = [(options.text_model, write_table, count, "rows") for count in options.rows]
    cases += [(options.picture_model, draw_pictures, count, "pictures") for count in options.pictures]
    for model, write, count, noun in cases:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {count:,} {noun} | {measured(model, write(Path(scratch), count))} |", flush=True)


if __name__ == "__main__":
    main()
