"""Runs a training model step by step."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.files.load import Model, load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.files.streaming import encoded
from onnx_autodiff.compiler.limits import MAX_FILE_BYTES
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import SHAPING
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.check.inputs.user import conform
from onnx_autodiff.runtime.data.readers import Arrays, read_arrays
from onnx_autodiff.runtime.engine.ort import Libraries, Session, custom_operators
from onnx_autodiff.runtime.engine.providers import find_provider
from onnx_autodiff.runtime.step.state import State, StateBuffers, is_static

# A full collection takes a tenth of a second or more.
_WORTH_COLLECTING = 2**20


class Trainer:
    """Runs a training model, a ModelProto or a path, and carries its state from one step to the next.

    Args:
        model: What `differentiate` or `autodiff compile` made, with an optimizer.
        threads: onnxruntime's threads. The default is its own choice.
        provider: One of its execution providers, as in "cuda,device_id=1". The default is the CPU.
        custom_ops: The shared libraries that hold the model's custom operators.

    Example:
        trainer = Trainer(differentiate("model.onnx", loss="cross-entropy", optimizer="adamw"))
        for x, labels in batches:
            loss = trainer.step({"x": x, "logits_target": labels})["loss"]
        export("model.onnx", state=trainer, output="tuned.onnx")
    """

    def __init__(
        self,
        model: Model,
        *,
        threads: int | None = None,
        provider: str | None = None,
        custom_ops: Libraries = None,
    ) -> None:
        count, loaded = thread_count(threads), load_model(model).model
        weight_bytes = sum(tensor.nbytes for _, tensor in loaded.graph.initializers.tensor_items())
        with custom_operators(custom_ops):
            self._open(loaded, functools.partial(_session, model, loaded, count, provider), model)
        del loaded
        # A loaded model is full of reference cycles, which would keep its copy of the weights alive.
        if weight_bytes > _WORTH_COLLECTING:
            gc.collect()

    def _open(self, loaded: ir.Model, start: Callable[[Manifest], Session], model: Model | None) -> None:
        manifest = Manifest.from_metadata(loaded.metadata_props)
        self._shaping = manifest.shaping
        ports = {str(port.name): port for port in loaded.graph.inputs}
        if manifest.reduce and any(port.name == manifest.loss for port in loaded.graph.outputs):
            raise AutodiffError(
                "This is the gradient model of a split step, which updates nothing. "
                "Run it on onnxruntime, and give Trainer the update model."
            )
        if absent := [name for name in manifest.state if name not in ports]:
            raise AutodiffError(f"The manifest names {quoted(absent)}, which is no input. Compile it again.")
        stored = stored_defaults(model, manifest, ports)
        session = start(manifest)
        self._buffers = StateBuffers(
            session, manifest, {name: without_default(ports[name]) for name in manifest.state}
        )
        self._state = State(self._buffers)
        for name in manifest.state:
            if (first := stored[name] if name in stored else _start(ports[name])) is not None:
                self._state[name] = first
        fed = {name: port for name, port in ports.items() if name not in manifest.state}
        self._defaults = {name: stored[name] for name in fed if name in stored}
        self._required = [name for name, port in fed.items() if not port.is_initializer()]
        self._ports = [without_default(port) for port in fed.values()]

    @property
    def state(self) -> MutableMapping[str, Array]:
        """The weights and the optimizer's state, by input name. A read gives a copy."""
        return self._state

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._state.update(values)

    def step(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Run once, and return the outputs that are not state. A refused batch changes no state."""
        if not isinstance(batch, Mapping):
            raise AutodiffError(f"A batch maps input names to arrays, and this is a {type(batch).__name__}.")
        if carried := [name for name in batch if name in self._buffers.ports]:
            raise AutodiffError(f"The batch holds {quoted(carried)}, which is state. Write to trainer.state.")
        if len(self._state) < len(self._buffers.ports):
            unset = [name for name in self._buffers.ports if name not in self._state]
            raise AutodiffError(f"{quoted(unset)} has a dynamic shape and no value. Write to trainer.state.")
        return self._buffers.run(conform(self._defaults | dict(batch), self._ports, self._required))


def thread_count(threads: int | None) -> int:
    if threads is not None and not (isinstance(threads, int | np.integer) and 0 < threads < 2**16):
        raise UsageError(f"threads takes a positive whole number, not {threads!r}.")
    return int(threads or 0)


def trainer_of(model: ir.Model, start: Callable[[ir.Model], Session]) -> Trainer:
    """Return one for a model that was just compiled, and use that up. `start` opens its session."""

    def without_state(manifest: Manifest) -> Session:
        for name in manifest.state:  # They are always fed, and onnxruntime would keep a copy.
            model.graph.initializers.pop(name, None)
        return start(model)

    trainer = Trainer.__new__(Trainer)
    trainer._open(model, without_state, None)
    return trainer


def retire(trainer: Trainer) -> None:
    """Free its session. The state can still be read."""
    trainer._buffers.close()


def shaping_of(trainer: Trainer) -> dict[str, Any]:
    """Return the options that shaped its weights. A model of release 0.1.0 does not record them."""
    recorded = {name: tuple(x) if isinstance(x, list) else x for name, x in trainer._shaping.items()}
    return {"tie_embeddings": False} | {name: x for name, x in recorded.items() if name in SHAPING}


def _session(
    model: Model, loaded: ir.Model, threads: int, provider: str | None, manifest: Manifest
) -> Session:
    return Session(_loadable(model, loaded, manifest), threads=threads, provider=find_provider(provider))


def _loadable(model: Model, loaded: ir.Model, manifest: Manifest) -> Path | bytes:
    """Without the state's starting values if they are most of the model, or onnxruntime would keep a copy."""
    weights = loaded.graph.initializers
    sizes = {name: tensor.nbytes for name, tensor in weights.tensor_items()}
    carried = [name for name in manifest.state if name in sizes]
    if sum(sizes.values()) < min(2 * sum(map(sizes.__getitem__, carried)), MAX_FILE_BYTES):
        for name in carried:
            del weights[name]
        return bytes(to_proto(loaded).SerializeToString())
    return serialized(model)


def serialized(model: Model) -> Path | bytes:
    try:
        return encoded(model) if isinstance(model, onnx.ModelProto) else Path(model)
    except EncodeError as error:
        raise AutodiffError(
            "The model exceeds 2 GiB. Save it with external data, and pass its path."
        ) from error


def stored_defaults(model: object, manifest: Manifest, ports: Mapping[str, ir.Value]) -> Arrays:
    """The values that `--weights inputs` put beside the model."""
    if any(port.is_initializer() for port in ports.values()):
        return {}
    if isinstance(model, str | os.PathLike) and os.path.exists(file := f"{os.fspath(model)}.safetensors"):
        return {name: np.array(array) for name, array in read_arrays(file).items()}
    if manifest.learning_rate:  # It has a default in every other mode.
        raise AutodiffError(
            "The model was compiled with --weights inputs, so its weights are not in it. "
            "Pass its path, with its .safetensors file beside it."
        )
    return {}


def _start(port: ir.Value) -> Array | None:
    if port.const_value is not None:
        return port.const_value.numpy()
    if port.shape is None or port.dtype is None or not is_static(port):
        return None
    return np.zeros(port.shape.numpy(), port.dtype.numpy())


def without_default(port: ir.Value) -> ir.Value:
    """The port itself would keep the whole model in memory."""
    return ir.Value(name=port.name, type=port.type, shape=port.shape)
