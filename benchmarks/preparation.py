"""The CPU time and peak memory of preparing text and pictures, a process each. Prints a Markdown table."""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from onnx_autodiff.compiler.hub.companions import Companions
from onnx_autodiff.runtime.prepare.pictures import PictureFolder
from onnx_autodiff.runtime.prepare.tokenizer import Tokenizer
from onnx_autodiff.runtime.prepare.tokens import TokenStore

WORDS = "why has my new card not arrived and what is the exchange rate for a transfer in euros today"
CHUNK = 2_000


def sentences(folder: Path, count: int) -> str:
    tokenizer = Tokenizer(Companions(folder, {path.name: path for path in folder.iterdir()}))
    store, words, choices = TokenStore(), WORDS.split(), random.Random(0).choices
    for _ in range(count // CHUNK):
        store.extend(tokenizer.texts([" ".join(choices(words, k=12)) for _ in range(CHUNK)]))
    return f"{len(store):,} sentences, {store.lengths.sum():,} tokens"


def pictures(folder: Path) -> str:
    opened = PictureFolder(folder)
    return f"{len(opened):,} pictures, checksum {opened.checksum[:8]}"


def draw(folder: Path, count: int) -> None:
    from PIL import Image

    for index in range(count):
        (folder / str(index % 10)).mkdir(exist_ok=True)
        Image.new("RGB", (64, 64), index).save(folder / str(index % 10) / f"{index}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder with a tokenizer's files")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        start = time.process_time()
        is_text = options.case != "pictures"
        work = sentences(options.folder, int(options.case)) if is_text else pictures(options.folder)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"| {work} | {time.process_time() - start:.2f} | {peak:.0f} |")
        return
    print("| Work | CPU seconds | Peak MiB |\n|---|--:|--:|", flush=True)
    for count in 0, 100_000, 1_000_000:
        subprocess.run([sys.executable, __file__, options.folder, "--case", str(count)], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        draw(Path(scratch), 10_000)
        subprocess.run([sys.executable, __file__, scratch, "--case", "pictures"], check=True)


if __name__ == "__main__":
    main()
