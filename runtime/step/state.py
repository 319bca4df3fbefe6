"""A training model's state, in buffers that onnxruntime reads and writes in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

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
    reader. Where the compiler has ruled that out, both roles share one buffer. A provider that cannot write
    into bound buffers allocates each next value itself, and that stays on its device.
    """

    def __init__(self, session: Session, manifest: Manifest, ports: Mapping[str, ir.Value]) -> None:
        self._session, self._following, self.ports = session, manifest.state, ports
        self._in_place, carried = set(manifest.in_place), set(manifest.state.values())
        self._results = [name for name in session.outputs if name not in carried]
        # A step may change a dynamic shape, so onnxruntime allocates those anew each time too.
        is_fixed = session.provider.reuses_bindings
        self._fresh = dict.fromkeys(x for x, port in ports.items() if not (is_fixed and is_static(port)))
        # Counters and scalars are computed on the host.
        large = [x for x in self._fresh if (port := ports[x]).shape != ir.Shape([]) and _is_float(port)]
        self._on_device = [manifest.state[name] for name in large]
        self._on_host = [
            *self._results,
            *{manifest.state[x] for x in self._fresh}.difference(self._on_device),
        ]
        self.current: dict[str, Buffer] = {}
        self._spare: dict[str, Buffer] = {}
        self._bindings: list[Binding] = []
        self._fed: set[str] = set()

    def write(self, name: str, array: Array) -> None:
        self.current[name] = self._session.place(array)
        if name in self._fresh:
            self._spare.pop(name, None)
        elif name in self._in_place:
            self._spare[name] = self.current[name]
        elif name not in self._spare:
            self._spare[name] = self._session.place(array)
        self._bindings = []

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        # A binding remembers its inputs, so one that is no longer fed would not return to its default.
        if not self._bindings or self._fed != feeds.keys():
            self._bindings = [self._bind(self.current, self._spare), self._bind(self._spare, self.current)]
            self._fed = set(feeds)
        binding = self._bindings[0]
        for name in self._fresh:
            binding.feed(name, self.current[name])
        binding.run(feeds, self._on_host, self._on_device)
        results = {name: binding.result(name) for name in self._results}
        following = binding.buffers([self._following[name] for name in self._fresh])
        self._spare |= dict(zip(self._fresh, following, strict=True))
        self.current, self._spare = self._spare, self.current
        self._bindings.reverse()
        return results

    def close(self) -> None:
        """Free the session. The state stays, on the host."""
        for name in [name for name, buffer in self.current.items() if buffer.is_on_device]:
            self.current[name] = self._session.place(self.current[name].read(), on_host=True)
        self._spare, self._bindings = {}, []
        self._session.close()

    def _bind(self, read: Mapping[str, Buffer], written: Mapping[str, Buffer]) -> Binding:
        binding = Binding(self._session)
        for name, output in self._following.items():
            if name not in self._fresh:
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
        return self._buffers.current[name].read()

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


def _is_float(port: ir.Value) -> bool:
    return port.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def is_static(port: ir.Value) -> bool:
    return port.shape is not None and port.shape.is_static()
