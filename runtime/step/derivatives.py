"""Calls a compiled model like a function."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Model, load_model
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.messages import did_you_mean, near_names, quoted
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.check.inputs.user import conform
from onnx_autodiff.runtime.engine.ort import Libraries, Session, custom_operators
from onnx_autodiff.runtime.engine.providers import find_provider
from onnx_autodiff.runtime.step.trainer import serialized, stored_defaults, thread_count, without_default

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Results:
    """Each maps the source model's own names to arrays. Those that the mode does not give are empty."""

    # The model's own, and `loss`.
    outputs: dict[str, Any]
    gradients: Arrays
    tangents: Arrays
    hvps: Arrays
    # `jacobians[y][x]` has the axes of y, and then those of x.
    jacobians: dict[str, Arrays]
    hessians: dict[str, Arrays]


class Derivatives:
    """Runs a compiled model of any mode on arrays, and returns its derivatives under the source's names.

    Args:
        model: What `differentiate` or `autodiff compile` made, without an optimizer.
        threads: onnxruntime's threads. The default is its own choice.
        provider: One of its execution providers. The default is the CPU.
        custom_ops: The shared libraries that hold the model's custom operators.

    Example:
        energy = Derivatives(differentiate("potential.onnx", wrt="positions", mode="hessian"))
        found = energy({"positions": positions})
        forces, hessian = -found.gradients["positions"], found.hessians["positions"]["positions"]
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
        self._manifest = manifest = Manifest.from_metadata(loaded.metadata_props)
        if manifest.applied or manifest.reduce or manifest.learning_rate:
            raise AutodiffError("This model has an optimizer, and returns no derivatives. Use Trainer.")
        if manifest.backward:
            raise AutodiffError("This is one of two files. Compile the model again without --backward.")
        ports = {str(port.name): port for port in loaded.graph.inputs}
        self._defaults = stored_defaults(model, manifest, ports)
        self._ports = {name: without_default(port) for name, port in ports.items()}
        self._required = [
            x for x, port in ports.items() if not (port.is_initializer() or x in self._defaults)
        ]
        self._other_outputs = {*manifest.derivatives, *manifest.state.values()}
        self._accepted: Mapping[str, object] | None = None
        with custom_operators(custom_ops):
            self._session = Session(serialized(model), threads=count, provider=find_provider(provider))

    def __call__(
        self,
        inputs: Mapping[str, Any],
        *,
        seeds: Mapping[str, Any] | None = None,
        tangents: Mapping[str, Any] | None = None,
    ) -> Results:
        """Run once.

        Args:
            inputs: The model's inputs, any targets of its loss, and any weights to use in place of its own.
            seeds: In reverse mode without a loss: the gradient of each output. A scalar's defaults to 1.
            tangents: For "forward" and "hvp": the direction in each `wrt` tensor. One that is left out is 0.
        """
        manifest = self._manifest
        feeds = _renamed("inputs", inputs, {name: name for name in self._ports})
        feeds |= _renamed("seeds", {} if seeds is None else seeds, manifest.seeds)
        feeds |= _renamed("tangents", {} if tangents is None else tangents, manifest.tangents)
        if manifest.tangents and feeds.keys().isdisjoint(manifest.tangents.values()):
            raise AutodiffError(
                f"This model needs a direction: pass tangents for {quoted(manifest.tangents)}."
            )
        if lacking := [
            y for y, port in manifest.seeds.items() if port in self._required and port not in feeds
        ]:
            raise AutodiffError(
                f"This model needs seeds: pass an array shaped like {quoted(lacking)} in seeds."
            )
        for name, port in manifest.tangents.items():
            if port not in feeds:
                feeds[port] = _zeros(name, self._ports[port], feeds.get(name))
            elif isinstance(x := feeds.get(name), np.ndarray) and np.shape(feeds[port]) != x.shape:
                shapes = f"has shape {list(np.shape(feeds[port]))}, and '{name}' {list(x.shape)}"
                raise AutodiffError(f"The tangent of '{name}' {shapes}.")
        found = self._session.run(self._defaults | self._conformed(feeds))

        def named(outputs: Mapping[str, str]) -> Arrays:
            return {name: found[output] for name, output in outputs.items()}

        return Results(
            {name: y for name, y in found.items() if name not in self._other_outputs},
            named(manifest.gradients),
            named(manifest.output_tangents),
            named(manifest.hvps),
            {y: named(row) for y, row in manifest.jacobians.items()},
            {x: named(row) for x, row in manifest.hessians.items()},
        )

    def _conformed(self, feeds: dict[str, Any]) -> dict[str, Any]:
        """Arrays that are like the last ones to pass need no check, which takes as long as a small model."""
        kinds = {name: (x.dtype, x.shape) if type(x) is np.ndarray else None for name, x in feeds.items()}
        if kinds == self._accepted:
            return feeds
        feeds = conform(feeds, list(self._ports.values()), self._required)
        self._accepted = {name: (x.dtype, x.shape) for name, x in feeds.items() if type(x) is np.ndarray}
        return feeds


def _renamed(what: str, given: Mapping[str, Any], ports: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise AutodiffError(f"{what} maps names to arrays, and this is a {type(given).__name__}.")
    for name in given:
        if name not in ports:
            takes = f"It takes {quoted(ports)}." if ports else "It takes none."
            hint = did_you_mean(near_names(str(name), ports), takes)
            raise AutodiffError(f"The {what} hold '{name}', which the model does not take. {hint}")
    return {ports[name]: value for name, value in given.items()}


def _zeros(name: str, port: ir.Value, value: Any) -> Array:
    is_static = port.shape is not None and port.shape.is_static()
    if port.dtype is None or not isinstance(port.type, ir.TensorType) or (value is None and not is_static):
        raise AutodiffError(f"The shape of '{name}' is not known yet, so its tangent has to be given.")
    return np.zeros(
        port.shape.numpy() if port.shape is not None and is_static else np.shape(value), port.dtype.numpy()
    )
