"""One run of the forward graph, recorded as a flat list of steps: branches taken, loops unrolled."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph import graphs
from onnx_autodiff.passes.specialise.chunked_head import CHUNKED
from onnx_autodiff.runtime.check.tape.instrumented import is_random
from onnx_autodiff.runtime.check.tape.kernels import Kernel, Library
from onnx_autodiff.runtime.check.tape.values import Values, is_float, mapped
from onnx_autodiff.runtime.engine.ort import RunError

MAX_LOOP_STEPS = 200_000  # Nodes run inside Loops, over all their iterations.
MAX_BYTES = 4 << 30
_MOST_HELD_BYTES = 2**26  # Of weights.

Slot = int
Scope = ChainMap[ir.Value, Slot]
ABSENT: Slot = 0  # Holds None, for an optional operand that is left out.


class TooLong(RunError):
    """The run does not seem to end."""


@dataclass(frozen=True, slots=True)
class Step:
    kernel: Kernel
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]


@dataclass(frozen=True, slots=True)
class Bypass:
    """A branch or a loop body that did not run, with what it would have read and what its node gave."""

    node: ir.Node
    body: ir.Graph
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]


class _Values(list[Any]):
    """A large model's weight stays in its file, and is read for as long as one node needs it."""

    def __getitem__(self, slot: Any) -> Any:
        value = super().__getitem__(slot)
        return mapped(value) if isinstance(value, ir.ExternalTensor | ir.LazyTensor) else value


@dataclass
class Tape:
    values: list[Any] = field(default_factory=lambda: _Values([None]))
    steps: list[Step] = field(default_factory=list)  # Only those that take and give floats.
    slots: dict[str, Slot] = field(default_factory=dict)  # The top graph's tensors.
    entered: set[ir.Graph] = field(default_factory=set)  # The branches and loop bodies that ran.
    bypasses: list[Bypass] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return self.values[self.slots[name]]


def record(graph: ir.Graph, wanted: Sequence[ir.Value], feeds: Values, library: Library) -> Tape:
    """Run the nodes that `wanted` needs, and return the tape. The graph calls no functions."""
    recorder = _Recorder(library)
    fed = (value for value in graph.inputs if value.name in feeds)
    scope = Scope({value: recorder.store(feeds[str(value.name)]) for value in fed})
    recorder.run(graphs.needed_nodes(graph, wanted), scope)
    for value in wanted:
        recorder.read(value, scope)
    recorder.tape.slots = {str(value.name): slot for value, slot in scope.items()}
    return recorder.tape


def _attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


class _Recorder:
    def __init__(self, library: Library) -> None:
        self.tape = Tape()
        self._library = library
        self._identity = library.standard("Identity")
        self._kernels: dict[ir.Node, Kernel] = {}
        self._captures = functools.cache(graphs.captures)
        self._loop_steps = 0
        self._bytes = self._held = 0
        self._special: dict[str, Callable[[ir.Node, list[Slot], Scope], Sequence[Slot]]] = {
            "Atan": self._atan,
            "Constant": self._constant,
            "Dropout": self._dropout,
            "If": self._if,
            "Loop": self._loop,
            "Scan": self._scan,
            "SequenceMap": self._sequence_map,
        }

    def store(self, value: Any) -> Slot:
        self.tape.values.append(value)
        return len(self.tape.values) - 1

    def _store_tensor(self, tensor: ir.TensorProtocol) -> Slot:
        self._held += tensor.nbytes
        is_lazy = self._held > _MOST_HELD_BYTES and isinstance(tensor, ir.ExternalTensor | ir.LazyTensor)
        is_plain = tensor.dtype != ir.DataType.STRING and tensor.dtype.numpy().isbuiltin == 1
        return self.store(tensor if is_lazy and is_plain and tensor.size else np.asarray(tensor.numpy()))

    def read(self, value: ir.Value | None, scope: Scope) -> Slot:
        if value is None or not value.name:
            return ABSENT
        if value not in scope:
            assert value.const_value is not None
            scope.maps[-1][value] = self._store_tensor(value.const_value)
        return scope[value]

    def run(self, nodes: Iterable[ir.Node], scope: Scope) -> None:
        for node in nodes:
            inputs = [self.read(value, scope) for value in node.inputs]
            outputs = self._special.get(graphs.operator_name(node), self._plain)(node, inputs, scope)
            scope.update(zip(node.outputs, outputs, strict=False))

    def _apply(self, kernel: Kernel, inputs: Sequence[Slot]) -> list[Slot]:
        operands = [self.tape.values[slot] for slot in inputs]
        results = kernel(operands)
        if kernel is not self._identity:
            self._bytes += sum(getattr(result, "nbytes", 0) for result in results)
        if self._bytes > MAX_BYTES:
            raise TooLong(f"its intermediate tensors pass the limit of {MAX_BYTES >> 30} GiB")
        outputs = [self.store(result) for result in results]
        if any(map(is_float, operands)) and any(map(is_float, results)):
            self.tape.steps.append(Step(kernel, inputs, outputs))
        return outputs

    def _standard(self, op_type: str, *inputs: Slot, **attributes: Any) -> Slot:
        return self._apply(self._library.standard(op_type, **attributes), inputs)[0]

    def _plain(self, node: ir.Node, inputs: list[Slot], scope: Scope) -> list[Slot]:
        if node not in self._kernels:
            self._kernels[node] = (self._library.private if is_random(node) else self._library.shared)(node)
        try:
            outputs = iter(self._apply(self._kernels[node], inputs))
        except RunError as error:
            raise type(error)(f"at {graphs.describe(node)}: {error}") from error
        return [next(outputs) if value.name else ABSENT for value in node.outputs]

    def _constant(self, node: ir.Node, inputs: list[Slot], scope: Scope) -> list[Slot]:
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        if tensor is None or tensor.dtype == ir.DataType.STRING:
            return self._plain(node, inputs, scope)
        return [self._store_tensor(tensor)]

    def _atan(self, node: ir.Node, inputs: list[Slot], scope: Scope) -> list[Slot]:
        """On its axis, atan2 has an infinite quotient. There, atan(a / b) moves as -atan(b / a)."""
        [angle], quotient = self._plain(node, inputs, scope), graphs.operands(node)[0].producer()
        on_axis = np.asarray(np.isinf(self.tape.values[inputs[0]]))
        if quotient is None or not graphs.is_op(quotient, "Div") or not on_axis.any():
            return [angle]
        a, b = (self.read(value, scope) for value in quotient.inputs)
        turn = self._standard("Atan", self._standard("Div", b, a))
        near = self._standard("Sub", self.store(self.tape.values[angle]), turn)
        return [self._standard("Where", self.store(on_axis), near, angle)]

    def _dropout(self, node: ir.Node, inputs: list[Slot], scope: Scope) -> list[Slot]:
        """Sample the mask once, on ones, so that the tape holds a product that can be repeated."""
        ones = self.store(np.ones_like(self.tape.values[inputs[0]]))
        scale, *mask = self._plain(node, [ones, *inputs[1:]], scope)
        self.tape.steps.pop()
        return [self._standard("Mul", inputs[0], scale), *mask]

    def _call(
        self, body: ir.Graph, inputs: Sequence[Slot], outer: Scope, nodes: Sequence[ir.Node] | None = None
    ) -> list[Slot]:
        """Where only some of the body's `nodes` run, the results of the others are absent."""
        scope = outer.new_child(dict(zip(body.inputs, inputs, strict=False)))
        self.tape.entered.add(body)
        self.run(body if nodes is None else nodes, scope)
        return self._copies(
            scope.get(x, ABSENT) if x.producer() else self.read(x, scope) for x in body.outputs
        )

    def _copies(self, slots: Iterable[Slot]) -> list[Slot]:
        """Return copies of `slots`.

        Two tensors must not share one, since either may be perturbed or stopped alone.
        """
        return [self._apply(self._identity, [slot])[0] for slot in slots]

    def _if(self, node: ir.Node, inputs: list[Slot], scope: Scope) -> list[Slot]:
        branches = [_attribute(node, "then_branch"), _attribute(node, "else_branch")]
        taken, other = branches if self.tape.values[inputs[0]].all() else branches[::-1]
        outputs = self._call(taken, [], scope)
        self._bypass(node, other, [], outputs, scope)
        return outputs

    def _bypass(
        self, node: ir.Node, body: ir.Graph, inputs: list[Slot], outputs: list[Slot], scope: Scope
    ) -> None:
        if body not in self.tape.entered:
            captured = [self.read(value, scope) for value in self._captures(body)]
            self.tape.bypasses.append(Bypass(node, body, [*inputs, *captured], outputs))

    def _loop(self, node: ir.Node, inputs: list[Slot], scope: Scope) -> list[Slot]:
        body, values = _attribute(node, "body"), self.tape.values
        count, condition, *carried = inputs
        condition = condition or self.store(np.array(True))
        # A loop over chunks also carries its own gradient, for which it unpacks a whole weight.
        rows, nodes = (
            [],
            graphs.needed_nodes(body, body.outputs[:2]) if CHUNKED in node.metadata_props else None,
        )
        for iteration in range(values[count].item()) if count else itertools.count():
            if not values[condition].all():
                break
            self._loop_steps += len(body) + 1
            if self._loop_steps > MAX_LOOP_STEPS:
                raise TooLong(f"{graphs.describe(node)} is still running after {iteration} iterations")
            number = self.store(np.array(iteration, np.int64))
            condition, *results = self._call(body, [number, condition, *carried], scope, nodes)
            carried, row = results[: len(carried)], results[len(carried) :]
            rows.append(row)
        scanned = enumerate(body.outputs[1 + len(carried) :])
        outputs = [*self._copies(carried), *(self._stack([row[i] for row in rows], 0, v) for i, v in scanned)]
        self._bypass(node, body, carried, outputs, scope)
        return outputs

    def _scan(self, node: ir.Node, inputs: list[Slot], scope: Scope) -> list[Slot]:
        body, split = _attribute(node, "body"), len(inputs) - _attribute(node, "num_scan_inputs")
        carried, zeros = inputs[:split], itertools.repeat(0)
        axes, reverse = (_attribute(node, f"scan_input_{key}", zeros) for key in ("axes", "directions"))
        columns = list(map(self._unstack, inputs[split:], axes, reverse))
        rows = []
        for items in zip(*columns, strict=True):
            results = self._call(body, [*carried, *items], scope)
            carried = results[:split]
            rows.append(results[split:])
        axes, reverse = (_attribute(node, f"scan_output_{key}", zeros) for key in ("axes", "directions"))
        stacked = [
            self._stack([row[i] for row in rows][:: -1 if backwards else 1], axis, value)
            for i, (value, axis, backwards) in enumerate(
                zip(body.outputs[split:], axes, reverse, strict=False)
            )
        ]
        return [*self._copies(carried), *stacked]

    def _sequence_map(self, node: ir.Node, inputs: list[Slot], scope: Scope) -> list[Slot]:
        rows = []
        for position in range(len(self.tape.values[inputs[0]])):
            at = self.store(np.array(position, np.int64))
            items = [
                self._standard("SequenceAt", slot, at) if isinstance(self.tape.values[slot], list) else slot
                for slot in inputs
            ]
            rows.append(self._call(_attribute(node, "body"), items, scope))
        return [
            self._standard("SequenceConstruct", *(row[i] for row in rows)) for i in range(len(node.outputs))
        ]

    def _unstack(self, slot: Slot, axis: int, backwards: int) -> list[Slot]:
        gather = self._library.standard("Gather", axis=axis)
        positions = range(self.tape.values[slot].shape[axis])[:: -1 if backwards else 1]
        return [self._apply(gather, [slot, self.store(np.array(i, np.int64))])[0] for i in positions]

    def _stack(self, slots: list[Slot], axis: int, declared: ir.Value) -> Slot:
        if not slots:
            shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
            return self.store(np.zeros([0, *shape], (declared.dtype or ir.DataType.FLOAT).numpy()))
        sequence = self._standard("SequenceConstruct", *slots)
        return self._standard("ConcatFromSequence", sequence, axis=axis, new_axis=1)
