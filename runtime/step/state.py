"""A training model's state, in buffers that onnxruntime reads and writes in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.messages import did_you_mean, near_names
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.check.inputs.user import conform_value
from onnx_autodiff.runtime.engine.ort import Binding, Buffer, Session


class NoSuchState(AutodiffError, KeyError):
    __str__ = AutodiffError.__str__  # KeyError would put the message in quotes.


class StateBuffers:
    """Runs a session, and carries each state output over to its input.

    A tensor has two buffers, which swap roles after each run, because an update could overtake a later
    reader. Where the compiler has ruled that out, both roles share one buffer.
    """

    def __init__(self, session: Session, manifest: Manifest, ports: Mapping[str, ir.Value]) -> None:
        self._session, self._following, self.ports = session, manifest.state, ports
        self._in_place, carried = set(manifest.in_place), set(manifest.state.values())
        self._results = [name for name in session.outputs if name not in carried]
        # A step may change the shape of these, so onnxruntime allocates them anew each time.
        self._dynamic = [name for name, port in self.ports.items() if not is_static(port)]
        self.current: dict[str, Buffer] = {}
        self._spare: dict[str, Buffer] = {}
        self._bindings: list[Binding] = []
        self._fed: set[str] = set()

    def write(self, name: str, array: Array) -> None:
        self.current[name] = self._session.place(array)
        if name in self._in_place:
            self._spare[name] = self.current[name]
        elif name not in self._spare and name not in self._dynamic:
            self._spare[name] = self._session.place(array)
        self._bindings = []

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        # A binding remembers its inputs, so one that is no longer fed would not return to its default.
        if not self._bindings or self._fed != feeds.keys():
            self._bindings = [self._bind(self.current, self._spare), self._bind(self._spare, self.current)]
            self._fed = set(feeds)
        binding = self._bindings[0]
        for name in self._dynamic:
            binding.feed(name, self.current[name])
        binding.run(feeds, fresh=[*self._results, *(self._following[name] for name in self._dynamic)])
        results = {name: binding.result(name) for name in self._results}
        self._spare |= {name: binding.buffer(self._following[name]) for name in self._dynamic}
        self.current, self._spare = self._spare, self.current
        self._bindings.reverse()
        return results

    def close(self) -> None:
        del self._session
        self._spare, self._bindings = {}, []

    def _bind(self, read: Mapping[str, Buffer], written: Mapping[str, Buffer]) -> Binding:
        binding = self._session.binding()
        for name, output in self._following.items():
            if name not in self._dynamic:
                binding.feed(name, read[name])
                binding.receive(output, written[name])
        return binding


class State(MutableMapping[str, Array]):
    """The state by input name. A read gives a copy, and a write must suit the input's type and shape."""

    def __init__(self, buffers: StateBuffers) -> None:
        self._buffers = buffers

    @property
    def buffers(self) -> Mapping[str, Buffer]:
        """The present values without a copy, for another session to read."""
        return self._buffers.current

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise self._unknown(name)
        return np.array(self._buffers.current[name].numpy())

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._buffers.ports:
            raise self._unknown(name)
        self._buffers.write(name, conform_value(value, self._buffers.ports[name]))

    def __delitem__(self, name: str) -> None:
        raise AutodiffError(
            f"The model needs its state, so '{name}' cannot be removed. Overwrite it instead."
        )

    def __contains__(self, name: object) -> bool:
        return name in self._buffers.current

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._buffers.ports if name in self)

    def __len__(self) -> int:
        return len(self._buffers.current)

    def __repr__(self) -> str:
        return f"<state of {list(self)}>"

    def _unknown(self, name: str) -> NoSuchState:
        if name in self._buffers.ports:
            return NoSuchState(f"'{name}' has a dynamic shape and no value yet. Write it first.")
        hint = did_you_mean(
            near_names(str(name), self._buffers.ports), "list(trainer.state) gives the names."
        )
        return NoSuchState(f"The state has no '{name}'. {hint}")


def is_static(port: ir.Value) -> bool:
    return port.shape is not None and port.shape.is_static()
