"""The training model under test, in one file or two, and its instrumented copy."""

from __future__ import annotations

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import safetensors
import safetensors.numpy

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Model, load_model
from onnx_autodiff.compiler.files.save import write_model
from onnx_autodiff.compiler.graph import graphs
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.passes.normalise.normal_form import gather_weights
from onnx_autodiff.passes.quantized.int8 import has_integer_products, restore_products
from onnx_autodiff.passes.quantized.twin import has_rounding, remove_rounding
from onnx_autodiff.passes.replicate.split_step import rejoin
from onnx_autodiff.runtime.check import branches, steps
from onnx_autodiff.runtime.check.derivatives import objective
from onnx_autodiff.runtime.check.inputs import synthetic
from onnx_autodiff.runtime.check.tape import instrumented
from onnx_autodiff.runtime.check.tape.kernels import Library
from onnx_autodiff.runtime.check.tape.recording import Tape, record
from onnx_autodiff.runtime.check.tape.values import Values, converted, mapped
from onnx_autodiff.runtime.engine.ort import RunError, Session

Checked = Model | ir.Model
_LARGE_BYTES = 2**25
_FLOATS = {"float16": np.float16, "float": np.float32, "double": np.float64}
_SEEDS_A_FILE = 1 << 20
# As for the tape. With more, a Gemm rounds differently, and some Relu then lies on the other side of 0.
_THREADS = 1


class ModelUnderTest:
    """Runs a training model as it is written, as an instrumented copy, or node by node onto a tape."""

    def __init__(
        self,
        files: Sequence[Checked],
        update: Checked | None,
        weights: Path | None,
        scratch: Path,
        loaded: ir.Model | None = None,
    ) -> None:
        """`files` are the model and any backward model. `weights` has those that int8 products stand for.

        `loaded` is a copy of the first file, to use up.
        """
        self.defaults = defaults_beside(files[0])
        if update is not None:
            self.defaults |= defaults_beside(update)
            files, loaded = [rejoin(loaded or copy_of(files[0]), copy_of(update))], None
        self._files, self._weights, self._scratch = files, weights, scratch
        self._models = [loaded or copy_of(files[0]), *map(copy_of, files[1:])]
        self.has_integer_products = any(map(has_integer_products, self._models))
        stored = (x for model in self._models for _, x in model.graph.initializers.tensor_items())
        self.is_large = sum(tensor.nbytes for tensor in stored) > _LARGE_BYTES
        self.manifest = Manifest.from_metadata(self._models[0].metadata_props)
        self._require_matching_files()
        self.gradient_names = steps.gradient_names(self.manifest)
        self.ports = [port for model in self._models for port in model.graph.inputs]
        self.is_quantized = any(map(has_rounding, self._models))
        self.is_random, self.switches = self._instrument(self._models)
        self.types = {
            value.name: value.dtype for model in self._models for value in graphs.defined(model.graph)
        }
        self.is_float16 = any([instrumented.widen_float16(model) for model in self._models])  # noqa: C419
        self.graph = self._models[0].graph
        self.defaults |= steps.starting_state(self.required, self.manifest)
        # The tensors with a gradient that can be fed.
        self.movable = [str(port.name) for port in self.graph.inputs if port.name in self.gradient_names]
        self._library = Library(self._models[0])
        self._wanted, self._predictions = self._forward_values()
        for node in set(self.graph).difference(graphs.needed_nodes(self.graph, self._wanted)):
            for inner in node, *(x for graph in graphs.subgraphs(node) for x in graph.all_nodes()):
                inner.meta[synthetic.BACKWARD] = True
        self._sessions: dict[str, list[Session]] = {}

    def _instrument(self, models: Sequence[ir.Model], *, rounds: bool = False) -> tuple[bool, list[str]]:
        """Instrument the models. Return whether they have random operators, and their branch switches."""
        self.defaults |= steps.add_gain(models[0].graph, self.manifest)
        steps.densify_gradients(models[0].graph, self.manifest)
        steps.expose_gradients(models[0].graph, self.manifest)
        is_random = False
        for number, model in enumerate(models):
            if self.has_integer_products and not rounds:
                restore_products(model, _tensors_of(self._weights))
            branches.remember_names(model)
            instrumented.inline_calls(model)
            is_random |= instrumented.seed_random_operators(model, 1 + number * _SEEDS_A_FILE)
        if self.is_quantized and not rounds:
            remove_rounding(models)
        switches = branches.add_switches(models)
        self.defaults |= dict.fromkeys(switches, np.array(False))
        return is_random, switches

    @property
    def _is_altered(self) -> bool:
        """Whether gradients come from the instrumented copy, and not from the file."""
        return self.is_random or self.is_float16 or self.is_quantized or bool(self.manifest.applied)

    @property
    def rounds_on_purpose(self) -> bool:
        """Whether it is the instrumented copy, and not the file, that has to repeat the source's outputs."""
        return self.is_quantized or self.manifest.mixed_precision

    @property
    def has_predictions(self) -> bool:
        return not any(entry.get("is_partial") for entry in self.manifest.losses.values())

    @property
    def required(self) -> list[ir.Value]:
        """The inputs that are no seeds and have no default."""
        known = {*self.manifest.seeds.values(), *self.defaults, *self.graph.initializers}
        return [port for port in self.graph.inputs if port.name not in known]

    @property
    def loss_scale(self) -> str | None:
        """The input that holds the loss scale. A manifest without `update` leaves only its name to go by."""
        name: str | None = self.manifest.update.get("scalars", {"loss_scale": "loss_scale"}).get("loss_scale")
        return name if name in self.manifest.state else None

    def fed(self, name: str, feeds: Values) -> Any:
        """Return the value that an input has in a run on `feeds`."""
        if name in feeds or name in self.defaults:
            return feeds.get(name, self.defaults.get(name))
        tensor = self.graph.initializers[name].const_value
        assert tensor is not None
        return mapped(tensor) if tensor.nbytes else np.asarray(tensor.numpy())

    def fed_as_written(self, name: str, feeds: Values) -> Any:
        return self.in_written_types({name: self.fed(name, feeds)})[name]

    def in_written_types(self, values: Values) -> Values:
        """Return `values`, in float16 where the files have them so."""
        narrow = (name for name in values if self.types.get(name) == ir.DataType.FLOAT16)
        return values | {name: converted(values[name], np.float16) for name in narrow}

    def rounded(self, feeds: Values) -> Values:
        """Return feeds for the instrumented copy that the files can take without rounding."""
        narrow = self.in_written_types(feeds)
        return {name: x if x is feeds[name] else converted(x, np.float32) for name, x in narrow.items()}

    def record(self, feeds: Values) -> Tape:
        return record(self.graph, self._wanted, self.defaults | feeds, self._library)

    def predict(self, feeds: Values) -> Values:
        """Return the tensors that the built-in losses judge. No target is read."""
        tape = record(self.graph, self._predictions, self.defaults | feeds, self._library)
        return {str(value.name): tape[str(value.name)] for value in self._predictions}

    def run(self, feeds: Values) -> Values:
        """Return every output, with the random numbers and the precision that `record` has."""
        if self._is_altered or self._is_forced(feeds):
            return self._run("instrumented", feeds, lambda: self._open(self._models, optimize=False))
        return self._run("files", feeds, lambda: self._open_files(optimize=True))

    def run_in_float16(self, feeds: Values) -> Values:
        """Return the outputs of `run`, in the files' own precision and with onnxruntime's rewrites."""
        optimize = not self.is_quantized
        if self.is_random or self.is_quantized or self.manifest.applied or self._is_forced(feeds):
            return self._run("float16", feeds, lambda: self._open(self._copies(), optimize=optimize))
        return self._run("files", feeds, lambda: self._open_files(optimize=True))

    def run_rounding(self, feeds: Values) -> Values:
        """Return the outputs that `run` gives, if every half-precision result is rounded."""

        def sessions() -> list[Session]:
            models = self._copies()
            for model in models:
                instrumented.round_to_float16(model)
            return self._open(models, optimize=False)

        return self._run("rounding", feeds, sessions)

    def run_with_rounding(self, feeds: Values) -> Values:
        """Return the outputs of `run`, with the quantizers that the files have."""
        self._sessions.clear()
        return run_in_turn(self._open(self._copies(rounds=True), optimize=False), self.defaults | feeds)

    def as_written(self, feeds: Values, outputs: Values) -> Values:
        """Return what the files themselves give, where `run` gave `outputs`."""
        # Other random numbers may give other shapes, which the seeds would not fit.
        if self.is_random and not self.manifest.applied:
            return self.in_written_types(outputs)
        return self.run_files(feeds, optimize=True) if self._is_altered else outputs

    def run_files(self, feeds: Values, *, optimize: bool) -> Values:
        return run_in_turn(self._open_files(optimize=optimize), self.defaults | feeds)

    def _is_forced(self, feeds: Values) -> bool:
        return any(feeds.get(name) for name in self.switches)

    def _run(self, kind: str, feeds: Values, sessions: Callable[[], list[Session]]) -> Values:
        if self.is_random or kind not in self._sessions:  # Only a new session repeats itself.
            self._sessions[kind] = sessions()
        return run_in_turn(self._sessions[kind], self.defaults | feeds)

    def _copies(self, *, rounds: bool = False) -> list[ir.Model]:
        models = list(map(copy_of, self._files))
        self._instrument(models, rounds=rounds)
        return models

    def _open(self, models: Sequence[ir.Model], *, optimize: bool) -> list[Session]:
        return [open_graph(model, self._scratch, optimize=optimize) for model in models]

    def _open_files(self, *, optimize: bool) -> list[Session]:
        return [open_model(file, self._scratch, optimize=optimize) for file in self._files]

    def _require_matching_files(self) -> None:
        if self.manifest.reduce:
            raise AutodiffError(
                "This is one of the two models of a split step. "
                "Check the gradient model, and name the update model with --update FILE."
            )
        if self.manifest.backward and len(self._models) == 1:
            raise AutodiffError(
                "This is one of the two files of a split training model. "
                "Check the forward model, and name the backward one with --backward FILE."
            )
        if Manifest.from_metadata(self._models[-1].metadata_props) != self.manifest:
            raise AutodiffError("The forward and backward models are not of one compilation. Compile again.")

    def _forward_values(self) -> tuple[list[ir.Value], list[ir.Value]]:
        """Return the values to record, and those that the built-in losses judge."""
        values = {str(value.name): value for value in graphs.defined(self.graph)}
        named = [*objective.terms(self.manifest), *self.gradient_names]
        # A model that skips tokens never has its whole prediction.
        judged = list(
            dict.fromkeys(x["of"] for x in self.manifest.losses.values() if not x.get("is_partial"))
        )
        backward = [*self.gradient_names.values(), *self.manifest.state.values()]
        ports = {port.name for model in self._models for port in (*model.graph.inputs, *model.graph.outputs)}
        missing = [name for name in (*named, *judged) if name not in values]
        missing += [name for name in (*backward, *self.manifest.seeds.values()) if name not in ports]
        if missing:
            raise AutodiffError(
                f"The manifest names {quoted(missing)}, which the model lacks. Compile it again."
            )
        outputs = [value for value in self.graph.outputs if value.name not in backward]
        predictions = [values[name] for name in judged]
        return [*(values[name] for name in named), *outputs, *predictions], predictions


def copy_of(model: Checked) -> ir.Model:
    """Return a model to edit. No weight is copied."""
    if not isinstance(model, ir.Model):
        return load_model(model).model
    clone = model.clone()
    for value in (x for graph in graphs.all_graphs(clone) for x in graphs.defined(graph)):
        value.type = copy.deepcopy(value.type)  # A clone shares it, and setting a dtype changes it in place.
    return clone


def open_model(model: Checked, scratch: Path, *, optimize: bool = True) -> Session:
    """Return a session for the model as it is, or failing that, for what the loader makes of it."""
    if isinstance(model, ir.Model):
        return open_graph(model, scratch, optimize=optimize)
    # onnxruntime would hold a large file's own weights twice.
    if not isinstance(model, onnx.ModelProto) and os.path.getsize(model) < _LARGE_BYTES:
        with contextlib.suppress(RunError):  # It may be text, or have its data behind links.
            return Session(Path(model), threads=_THREADS, optimize=optimize, arena=False)
    return open_graph(copy_of(model), scratch, optimize=optimize)


def open_graph(model: ir.Model, scratch: Path, *, optimize: bool) -> Session:
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        path = write_model(model, Path(folder, "model.onnx"), external=True)[0]
        # Packing pays for many runs only. But without it, MatMulNBits unpacks a whole weight at once.
        prepack = any(node.op_type == "MatMulNBits" for node in graphs.all_nodes(model))
        return Session(path, threads=_THREADS, optimize=optimize, arena=False, prepack=prepack)


def _tensors_of(path: Path | None) -> dict[str, ir.TensorProtocol]:
    if path is None:
        return {}
    gather_weights(model := load_model(path).model)
    return dict(model.graph.initializers.tensor_items())


def run_in_turn(sessions: Sequence[Session], feeds: Values) -> Values:
    """Run each model on the feeds and on the outputs of those before it."""
    outputs: Values = {}
    for session in sessions:
        known = feeds | outputs
        outputs |= session.run(
            {name: _as(kind, known[name]) for name, kind in session.inputs.items() if name in known}
        )
    return outputs


def _as(kind: str, value: object) -> object:
    """Return `value` in the float type that onnxruntime spells, say, seq(tensor(float16))."""
    element = kind.rpartition("(")[2].rstrip(")")
    return converted(value, _FLOATS[element]) if element in _FLOATS else value


def defaults_beside(model: Checked) -> Values:
    """Return what `--weights inputs` took out of the model."""
    if (
        isinstance(model, onnx.ModelProto | ir.Model)
        or not (path := Path(f"{os.fspath(model)}.safetensors")).exists()
    ):
        return {}
    try:
        arrays = safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise AutodiffError(f"Cannot read the weights '{path}': {error}. Compile the model again.") from error
    return {name: a.astype(np.float32) if a.dtype == np.float16 else a for name, a in arrays.items()}
