"""Emits nodes, with constant folding, common subexpression elimination, shape inference and fresh names."""

from __future__ import annotations

import abc
import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, cast

import numpy as np
import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import RANDOM_OPERATORS
from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.build.workspace import Workspace
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import OWN_PREFIX, remove
from onnx_autodiff.compiler.limits import MAX_CONSTANT_ELEMENTS
from onnx_autodiff.compiler.shapes.facts import Array, Facts, facts_of, input_facts, of_tensor, record
from onnx_autodiff.compiler.shapes.onnx_inference import schema_of


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    value: ir.Value
    facts: Facts


T = TypeVar("T", bound=Tensor)
# A tensor, a number, an array, a list of sizes, or None for an omitted input.
Input: TypeAlias = T | float | Array | Sequence[int | T] | None


class Emitter(abc.ABC, Generic[T]):
    """`op.Gemm(a, b, transA=1)` appends that node to `graph`, and returns its output.

    A number takes the type of the inputs that the schema ties it to. An attribute of None is left out.
    """

    def __init__(self, context: Workspace, graph: ir.Graph | None = None, prefix: str = "autodiff") -> None:
        self.context = context
        self.graph = ir.Graph([], [], nodes=[]) if graph is None else graph
        self.opset = context.model.opset_imports[""]
        self._prefix = prefix
        self._emitted: list[ir.Node] = []
        self._shared: ChainMap[Hashable, list[T]] = ChainMap()
        self._first_inputs: dict[ir.Value, T] = {}

    def __getattr__(self, op_type: str) -> Callable[..., T]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.emit, op_type)

    def emit(self, op_type: str, *inputs: Input[T], **attributes: Any) -> T:
        return self.multi(op_type, 1, *inputs, **attributes)[0]

    def multi(self, op_type: str, count: int, *inputs: Input[T], **attributes: Any) -> list[T]:
        """Emit a standard operator with `count` outputs."""
        schema = schema_of("", op_type, self.opset)
        if schema is None:
            raise Unsupported(f"it needs {op_type}, which opset {self.opset} does not have")
        operands = self._operands(schema, inputs)
        given = {name: value for name, value in attributes.items() if value is not None}
        values = tuple(None if x is None else x.value for x in operands)
        key = (op_type, count, values, tuple((name, _hashable(value)) for name, value in given.items()))
        if op_type in RANDOM_OPERATORS or key not in self._shared:
            typed = [_attribute(schema, name, value) for name, value in given.items()]
            self._shared[key] = self._simplest(
                ir.Node("", op_type, values, typed, num_outputs=count), operands
            )
        return self._shared[key]

    def _simplest(self, node: ir.Node, operands: Sequence[T | None]) -> list[T]:
        """Return the outputs of `node`, or what already holds them if it only does shape arithmetic."""
        inputs = [None if x is None else x.facts for x in operands]
        results = self.context.inference.node(node, inputs)
        first = results[0]
        # What derives from a float tensor is never folded: a later compile may want its gradient.
        integral = node.op_type in ("Shape", "Size") or not any(map(_is_float, [first, *inputs]))
        if integral and len(results) == 1 and first.data is not None:
            contents = (first.dtype, first.data.shape, tuple(first.data.flat))
            if first.constant is not None or contents in self._shared:
                remove(node)
                return self._shared[contents] if first.constant is None else [self.constant(first.constant)]
            self._shared[contents] = self.append(node, results)
            return self._shared[contents]
        if operands and operands[0] is not None:
            self._first_inputs[node.outputs[0]] = operands[0]
        return self.append(node, results)

    def append(self, node: ir.Node, results: Sequence[Facts]) -> list[T]:
        """Name a finished node and add it to the graph."""
        stem = f"{self._prefix}/{node.op_type}"
        node.name = node.name or self.context.node_names.fresh(stem)
        for value, facts in zip(node.outputs, results, strict=True):
            value.name = self.context.names.fresh(stem) if value.name is None else value.name
            record(value, facts)
        self.graph.append(node)
        self._emitted.append(node)
        return [self.wrap(value) for value in node.outputs]

    def inline(
        self,
        graph: ir.Graph,
        arguments: Mapping[ir.Value, T | None],
        attributes: Mapping[str, ir.Attr] | None = None,
        infer: bool = False,
    ) -> list[T | None]:
        """Copy the nodes of another graph, and return its outputs. Without `infer`, they keep their facts."""
        given = {port: None if x is None else x.value for port, x in arguments.items()}
        cloner = Cloner(
            outer=lambda value: given.get(value, value),
            rename=lambda name: self.context.names.fresh(f"{OWN_PREFIX}{self._prefix}/{name}"),
            rename_node=lambda name: self.context.node_names.fresh(f"{self._prefix}/{name}"),
            attributes=attributes or {},
        )
        for node in map(cloner.node, graph):
            known = (
                self.context.inference.node(node, input_facts(node)) if infer else map(facts_of, node.outputs)
            )
            self.append(node, list(known))
        return [None if value is None else self.wrap(value) for value in map(cloner.read, graph.outputs)]

    def copy(self, x: T) -> T:
        """Return `x` as a value of its own, which is never shared or folded."""
        return self.append(ir.Node("", "Identity", [x.value]), [x.facts])[0]

    def known_as(self, x: T, facts: Facts) -> T:
        """Return `x`, which replaces a value with these facts."""
        record(x.value, facts)
        return self.wrap(x.value)

    def release(self) -> list[ir.Node]:
        """Take all nodes out of the graph, to be inserted in another."""
        nodes = list(self.graph)
        self.graph.remove(nodes)
        return nodes

    @abc.abstractmethod
    def wrap(self, value: ir.Value) -> T:
        """Return a value that the graph can already see."""

    @abc.abstractmethod
    def tensor(self, x: T | float | Array | Sequence[int | T], dtype: ir.DataType | None = None) -> T:
        """Return `x` as a tensor, cast to `dtype` if one is given."""

    def placeholder(self, name: str, facts: Facts) -> T:
        """Return a value that no node produces, to become an input or be connected later."""
        value = ir.Value(name=self.context.names.fresh(name))
        record(value, facts)
        return self.wrap(value)

    def operand_of(self, x: T, op_type: str) -> T | None:
        """Return the first input of the producer of `x`, if this builder emitted it as an `op_type`."""
        producer = x.value.producer()
        return (
            self._first_inputs.get(x.value) if producer is not None and producer.op_type == op_type else None
        )

    @contextmanager
    def serving(self, prefix: str) -> Iterator[list[ir.Node]]:
        """Name new nodes after `prefix`, and collect them."""
        outer = self._prefix, self._emitted
        self._prefix, self._emitted = prefix, []
        try:
            yield self._emitted
        finally:
            self._prefix, self._emitted = outer

    @contextmanager
    def scope(self, name: str) -> Iterator[ir.Graph]:
        """Emit into a new subgraph, which may capture all that was emitted before."""
        outer = self.graph, self._shared
        self.graph = ir.Graph([], [], nodes=[], name=self.context.node_names.fresh(f"{self._prefix}/{name}"))
        self._shared = self._shared.new_child()
        try:
            yield self.graph
        finally:
            self.graph, self._shared = outer

    def _operands(self, schema: onnx.defs.OpSchema, inputs: Sequence[Input[T]]) -> list[T | None]:
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        if all(isinstance(x, Tensor) for x in given):
            return cast("list[T | None]", given)
        kinds = [schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(len(given))]
        types = {kind: x.facts.dtype for kind, x in zip(kinds, given, strict=True) if isinstance(x, Tensor)}
        return [
            None if x is None else self.tensor(x, types.get(kind))
            for kind, x in zip(kinds, given, strict=True)
        ]

    def constant(self, value: Any, dtype: ir.DataType | None = None) -> T:
        """Return a Constant.

        Without `dtype`, an array keeps its own type, and Python's numbers are int64 or float32.
        """
        array = np.asarray(value, None if dtype is None else dtype.numpy())
        if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32 if array.size else np.int64)
        if array.size > MAX_CONSTANT_ELEMENTS:
            raise Unsupported(
                f"it needs a constant of {array.size:,} entries; the limit is {MAX_CONSTANT_ELEMENTS:,}"
            )
        # Each scope has its own, because onnx's checker does not see the contents of captured constants.
        key, shared = ("Constant", array.dtype, array.shape, array.tobytes()), self._shared.maps[0]
        if key not in shared:
            tensor, name = ir.Tensor(array.copy()), self.context.names.fresh(f"{OWN_PREFIX}constant")
            node = ir.Node(
                "", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[ir.Value(name=name)]
            )
            node.name = self.context.node_names.fresh(name)
            shared[key] = self.append(node, [of_tensor(tensor)])
        return shared[key][0]


def _is_float(facts: Facts | None) -> bool:
    return facts is not None and (facts.dtype is None or facts.dtype.is_floating_point())


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return tuple(value) if isinstance(value, list | range) else value


def _attribute(schema: onnx.defs.OpSchema, name: str, value: Any) -> ir.Attr:
    kind = ir.AttributeType(cast(Any, schema.attributes[name].type).value)
    return ir.Attr(name, kind, ir.Tensor(value) if isinstance(value, np.ndarray) else value)
