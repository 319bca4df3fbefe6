"""Prints a hash of what each model compiles to under a spread of flags. A refactoring must not change it."""

import argparse
import contextlib
import hashlib
import io
import json
import shlex
import tempfile
from pathlib import Path

import onnx

from onnx_autodiff.cli.main import main as autodiff

# `{y}` is the model's first output, and `{other}` the file of a second model.
FLAGS = [
    "--tune gpu --weights inputs",
    "--backward {other}",
    "--backward {other} --stitch recompute-minimal --ties first",
    "--memory-budget 0.3",
    "--loss mse,of={y} --optimizer adamw,decay=matrices --clip-norm 1",
    "--loss cross-entropy,of={y} --loss mse,of={y} --optimizer sgd,momentum=0.9 --accumulate 2",
    "--loss l1,of={y} --optimizer adam --update {other} --batch-norm train",
    "--loss mse,of={y} --loss l1,of={y},reduction=sum --optimizer lamb --update {other} --dropout on",
    "--lora rank=2 --loss mse,of={y} --optimizer adamw --weights inputs",
    "--new-head 3 --tie auto --stitch recompute-all-non-inputs",
]


def fingerprint(model: Path, flags: str) -> str:
    """Return a hash of every file that is written, or of the error."""
    output = onnx.load(model, load_external_data=False).graph.output[0].name
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()) as printed:
        folder = Path(name)
        words = [word.format(y=output, other=folder / "other.onnx") for word in shlex.split(flags)]
        with contextlib.redirect_stderr(io.StringIO()):
            status = autodiff([str(model), "-o", str(folder / "out.onnx"), "--no-check", "--json", *words])
        if status:
            return (
                f"error {hashlib.sha256(json.loads(printed.getvalue())['error'].encode()).hexdigest()[:10]}"
            )
        return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.iterdir()))).hexdigest()[
            :16
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--each", type=int, default=len(FLAGS), help="sets of flags for each model, in turn")
    options = parser.parse_args()
    for number, model in enumerate(options.models):
        chosen = [FLAGS[(number * options.each + offset) % len(FLAGS)] for offset in range(options.each)]
        for flags in "", *chosen:
            print(fingerprint(model, flags), model, flags, flush=True)


if __name__ == "__main__":
    main()
