"""What each runtime is asked to do with a model: run it, run its gradients, and train it for a few steps."""

import contextlib
import io
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir
from models import Arrays, ModelUnderTest
from safetensors.numpy import load_file
from verdicts import LEARNING_RATE, faults_in_gradients, faults_in_outputs, faults_in_step

from onnx_autodiff import AutodiffError
from onnx_autodiff.cli.main import main as autodiff
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.runtime.engine.ort import Session

STEPS = 3


@dataclass
class Trial:
    folder: Path
    # The model, and then its external data.
    files: list[Path]
    # One run for each. After the first, a run also gets the `state` outputs of the one before.
    feeds: list[Arrays]
    # From a runtime's results to what is wrong with them.
    faults: Callable[[list[Arrays]], Iterator[str]]
    state: dict[str, str] = field(default_factory=dict)


@dataclass
class Compiled:
    files: list[Path]
    inputs: dict[str, ir.Value]
    # What `--weights inputs` took out of the model.
    defaults: Arrays
    manifest: Manifest
    session: Session


def source(tested: ModelUnderTest, folder: Path, flags: list[str]) -> Trial:
    values = [x for arrays in (*tested.feeds, *tested.outputs) for x in arrays.values()]
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in values):
        raise AutodiffError("Only models whose inputs and outputs are tensors of numbers can be compared.")

    def faults(results: list[Arrays]) -> Iterator[str]:
        for got, want in zip(results, tested.outputs, strict=True):
            yield from faults_in_outputs(got, want)

    return Trial(folder, list(tested.source.files), tested.feeds, faults)


def gradients(tested: ModelUnderTest, folder: Path, flags: list[str]) -> Trial:
    """Return the trial of the default training model.

    The weights stay initializers, as they do by default.
    """
    chosen = [f"--of={name}" for name in tested.named("seed/")]
    chosen += [f"--wrt={name}" for name in tested.named("grad/")]
    compiled = _compile(tested, folder, [*chosen, *(["--allow-unused"] if chosen else []), *flags])
    seeds, random = compiled.manifest.seeds, np.random.default_rng(0)
    required = {name: seed for name, seed in seeds.items() if not compiled.inputs[seed].is_initializer()}
    feeds = [
        compiled.defaults | given | {seed: _normal(random, outputs[name]) for name, seed in required.items()}
        for given, outputs in zip(tested.feeds, tested.outputs, strict=True)
    ]
    expected = [compiled.session.run(given) for given in feeds]

    def faults(results: list[Arrays]) -> Iterator[str]:
        for got, want in zip(results, expected, strict=True):
            yield from faults_in_gradients(got, want, list(compiled.manifest.gradients.values()))

    return Trial(folder, compiled.files, feeds, faults)


def step(tested: ModelUnderTest, folder: Path, flags: list[str]) -> Trial:
    """Return the trial of a few training steps.

    Training amplifies rounding, so onnxruntime repeats each step from the state that the runtime had.
    """
    compiled = _compile(tested, folder, [*_step_flags(tested, folder.with_name("gradients")), *flags])
    manifest, random = compiled.manifest, np.random.default_rng(0)
    cases = list(zip(tested.feeds, tested.outputs, strict=True))
    # An input that is trained keeps its shape.
    cases = cases[:1] if manifest.state.keys() & tested.feeds[0].keys() else cases
    batches = [
        compiled.defaults | given | _targets(compiled, outputs, random)
        for given, outputs in itertools.islice(itertools.cycle(cases), STEPS)
    ]
    start = {
        name: batches[0][name] if name in batches[0] else _zeros(compiled.inputs[name])
        for name in manifest.state
    }
    batches = [{name: x for name, x in batch.items() if name not in start} for batch in batches]

    def faults(results: list[Arrays]) -> Iterator[str]:
        state = start
        for batch, got in zip(batches, results, strict=True):
            yield from faults_in_step(got, compiled.session.run(batch | state), manifest)
            state = {name: got[output] for name, output in manifest.state.items()}

    return Trial(folder, compiled.files, [batches[0] | start, *batches[1:]], faults, manifest.state)


def _step_flags(tested: ModelUnderTest, earlier: Path) -> list[str]:
    """Return a loss on each output that the gradients were seeded at, for the weights among their tensors."""
    if not (earlier / "model.onnx").exists():
        raise AutodiffError("Its gradients do not compile.")
    model = load_model(earlier / "model.onnx").model
    manifest = Manifest.from_metadata(model.metadata_props)
    weights = [name for name in manifest.gradients if name in model.graph.initializers]
    flags = [f"--wrt={name}" for name in weights or manifest.gradients]
    for name in manifest.seeds:
        has_classes = "logits" in name and tested.outputs[0][name].ndim > 1
        flags.append(f"--loss={'cross-entropy' if has_classes else 'mse'},of={name}")
    return [*flags, "--allow-unused", f"--optimizer=adamw,lr={LEARNING_RATE}", "--weights=inputs"]


def _targets(compiled: Compiled, outputs: Arrays, random: np.random.Generator) -> Arrays:
    return {
        target: random.integers(0, outputs[name].shape[-1], outputs[name].shape[:-1])
        if compiled.inputs[target].dtype.is_integer()
        else _normal(random, outputs[name])
        for name, target in compiled.manifest.targets.items()
    }


def _normal(random: np.random.Generator, like: np.ndarray) -> np.ndarray:
    return np.asarray(random.standard_normal(like.shape), like.dtype)


def _zeros(port: ir.Value) -> np.ndarray:
    return np.zeros(list(port.shape), port.dtype.numpy())


def _compile(tested: ModelUnderTest, folder: Path, flags: list[str]) -> Compiled:
    folder.mkdir()
    path, report = folder / "model.onnx", io.StringIO()
    with contextlib.redirect_stdout(report), contextlib.redirect_stderr(io.StringIO()):
        status = autodiff(["compile", str(tested.path), "-o", str(path), "--no-check", "--json", *flags])
    if status:
        raise AutodiffError(json.loads(report.getvalue())["error"])
    loaded = load_model(path)
    inputs = {port.name: port for port in loaded.model.graph.inputs}
    manifest = Manifest.from_metadata(loaded.model.metadata_props)
    if inner := manifest.seeds.keys() - tested.outputs[0].keys():
        raise AutodiffError(f"Seeds are synthesised for outputs only, and '{min(inner)}' is not one.")
    defaults = load_file(file) if (file := folder / "model.onnx.safetensors").exists() else {}
    return Compiled(list(loaded.files), inputs, defaults, manifest, Session(path, threads=1))


TRIALS = {"source": source, "gradients": gradients, "step": step}
