"""Runs models and their training models on other runtimes, and compares the results with onnxruntime's.

Prints a Markdown table. Exits with 1 if any result of a training model is wrong, or if a runtime trains
fewer than 95% of the models that it runs.
"""

import argparse
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from engines import ENGINES, Engine, Unavailable
from models import ModelUnderTest, find_models
from table import Row, passes, render
from trials import TRIALS
from verdicts import Outcome, Verdict

from onnx_autodiff import AutodiffError

CACHE = Path(__file__).resolve().parents[2] / "build/runtimes"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/runtimes", description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="ONNX files, or folders that hold some at any depth")
    add(
        "--inputs",
        type=Path,
        help="an .npz file (default: the case*.npz beside a model, or synthetic inputs)",
    )
    add("--runtimes", nargs="+", choices=ENGINES, default=list(ENGINES), help="default: both")
    add("--flags", type=shlex.split, default=[], help="more flags for autodiff, as in --flags='--tune gpu'")
    add("--seconds", type=float, default=300, help="the time limit of one model on one runtime")
    add("--cache", type=Path, default=CACHE, help="where npm installs to (default: build/runtimes)")
    return parser.parse_args()


def examine(tested: ModelUnderTest, engines: list[Engine], options: argparse.Namespace) -> Row:
    """Return each runtime's verdicts. A runtime that does not run the source is not asked to train it."""
    row: Row = {engine.title: {} for engine in engines}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        for name, prepare in TRIALS.items():
            asked = [x for x in engines if name == "source" or row[x.title]["source"].outcome is Outcome.OK]
            if not asked:
                break
            try:
                trial = prepare(tested, Path(scratch, name), options.flags)
                judge = partial(Engine.judge, trial=trial, seconds=options.seconds)
                verdicts = list(pool.map(judge, asked))
            except AutodiffError as error:
                verdicts = [Verdict(Outcome.NO_REFERENCE, str(error))] * len(asked)
            for engine, verdict in zip(asked, verdicts, strict=True):
                row[engine.title][name] = verdict
    return row


def main() -> int:
    options = parse_options()
    try:
        models = find_models(options.models, options.inputs)
        engines = [ENGINES[name](options.cache) for name in dict.fromkeys(options.runtimes)]
    except (AutodiffError, Unavailable) as error:
        print(error, file=sys.stderr)
        return 2
    rows = {}
    for tested in models:
        print(tested.name, file=sys.stderr, flush=True)
        rows[tested.name] = examine(tested, engines, options)
    print(render(rows))
    return 0 if passes(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
