"""Emits nodes. It owns scalar types, shared constants and subexpressions, shapes and names."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.cloning import Cloner
from onnx_autodiff.compiler.effects import RANDOM_OPERATORS
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.expr import INT64, Dim, Expr, Operand
from onnx_autodiff.compiler.graphs import OWN_PREFIX, remove
from onnx_autodiff.compiler.limits import MAX_CONSTANT_ELEMENTS
from onnx_autodiff.compiler.shapes.facts import Array, Facts, facts_of, input_facts, of_tensor, record
from onnx_autodiff.compiler.shapes.fallback import schema_of
from onnx_autodiff.compiler.shapes.sizes import Size, Symbol, unknown

if TYPE_CHECKING:
    from onnx_autodiff.compiler.context import Context

# An Expr, a number, an array, a list of sizes, or None for an omitted input.
Input = Expr | float | Array | Sequence[Dim] | None


class Builder:
    """`op.Gemm(a, b, transA=1)` appends that node to `graph`, and returns its output.

    A number takes the type of the inputs that the schema ties it to. An attribute of None is left out.
    """

    def __init__(self, context: Context, graph: ir.Graph | None = None, prefix: str = "autodiff") -> None:
        self.context = context
        self.graph = ir.Graph([], [], nodes=[]) if graph is None else graph
        self.opset = context.model.opset_imports[""]
        self._prefix = prefix
        self._emitted: list[ir.Node] = []
        self._shared: ChainMap[Hashable, list[Expr]] = ChainMap()
        self._carriers: dict[Size, tuple[Expr, int]] = {}
        self._first_inputs: dict[ir.Value, Expr] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Expr]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.emit, op_type)

    def emit(self, op_type: str, *inputs: Input, **attributes: Any) -> Expr:
        return self.multi(op_type, 1, *inputs, **attributes)[0]

    def multi(self, op_type: str, count: int, *inputs: Input, **attributes: Any) -> list[Expr]:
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

    def _simplest(self, node: ir.Node, operands: Sequence[Expr | None]) -> list[Expr]:
        """The outputs of `node`, or what already holds them if it only does shape arithmetic."""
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

    def append(self, node: ir.Node, results: Sequence[Facts]) -> list[Expr]:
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
        arguments: Mapping[ir.Value, Expr | None],
        attributes: Mapping[str, ir.Attr] | None = None,
        infer: bool = False,
    ) -> list[Expr | None]:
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

    def copy(self, x: Expr) -> Expr:
        """`x` as a value of its own, which is never shared or folded."""
        return self.append(ir.Node("", "Identity", [x.value]), [x.facts])[0]

    def known_as(self, x: Expr, facts: Facts) -> Expr:
        """`x`, which replaces a value with these facts."""
        record(x.value, facts)
        return self.wrap(x.value)

    def release(self) -> list[ir.Node]:
        """Take all nodes out of the graph, to be inserted in another."""
        nodes = list(self.graph)
        self.graph.remove(nodes)
        return nodes

    def wrap(self, value: ir.Value) -> Expr:
        """A value that the graph can already see."""
        return Expr(self, value, facts_of(value))

    def placeholder(self, name: str, facts: Facts) -> Expr:
        """A value that no node produces, to become an input or be connected later."""
        value = ir.Value(name=self.context.names.fresh(name))
        record(value, facts)
        return self.wrap(value)

    def operand_of(self, x: Expr, op_type: str) -> Expr | None:
        """The first input of the node that produced `x`, if this builder emitted it as an `op_type`."""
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

    def _operands(self, schema: onnx.defs.OpSchema, inputs: Sequence[Input]) -> list[Expr | None]:
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        if all(isinstance(x, Expr) for x in given):
            return [x for x in given if isinstance(x, Expr)]
        kinds = [schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(len(given))]
        types = {kind: x.facts.dtype for kind, x in zip(kinds, given, strict=True) if isinstance(x, Expr)}
        return [
            None if x is None else self.tensor(x, types.get(kind))
            for kind, x in zip(kinds, given, strict=True)
        ]

    def tensor(self, x: Expr | float | Array | Sequence[Dim], dtype: ir.DataType | None = None) -> Expr:
        """`x` as an Expr, cast to `dtype` if one is given."""
        if not isinstance(x, Expr):
            dynamic = isinstance(x, Sequence) and any(isinstance(entry, Expr) for entry in x)
            x = self.pack(x) if isinstance(x, Sequence) and dynamic else self.constant(x, dtype)
        return x if dtype is None else x.cast(dtype)

    def constant(self, value: Any, dtype: ir.DataType | None = None) -> Expr:
        """Without `dtype`, an array keeps its own type, and Python's numbers are int64 or float32."""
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

    def offer_sizes(self, x: Expr) -> None:
        """Read dynamic sizes from `x` where it has them, rather than from a tensor kept only for that."""
        for axis, size in enumerate(() if x.facts.containers else x.facts.shape or ()):
            if isinstance(size, Symbol):
                self._carriers.setdefault(size, (x, axis))

    def offered_shape(self, facts: Facts) -> list[Dim] | None:
        """This shape, if each of its dynamic sizes was offered."""
        if facts.shape is None or any(isinstance(n, Symbol) and n not in self._carriers for n in facts.shape):
            return None
        return [n if isinstance(n, int) else self.size(*self._carriers[n]) for n in facts.shape]

    def size(self, x: Expr, axis: int) -> Dim:
        size = (x.facts.shape or ())[axis]
        if isinstance(size, int):
            return size
        key = (INT64, (), (size,))
        if key not in self._shared:
            carrier, axis = self._carriers.get(size, (x, axis))
            self._shared[key] = [self.Shape(carrier).take(axis)]
        return self._shared[key][0]

    def size_of(self, dim: Dim) -> Size:
        """What is provable about a size."""
        if not isinstance(dim, Expr):
            return int(dim)
        return dim.facts.entries[0] if dim.facts.entries else unknown()

    def pack(self, dims: Iterable[Dim]) -> Expr:
        """Sizes as an int64 vector."""
        listed = list(dims)
        sizes = tuple(map(self.size_of, listed))
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, INT64)
        if known := self._shared.get((INT64, (len(sizes),), sizes)):
            return known[0]
        return self.concat(
            [x.cast(INT64).unsqueeze(0) if isinstance(x, Expr) else self.pack([x]) for x in listed]
        )

    def concat(self, parts: Sequence[Expr], axis: int = 0) -> Expr:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis)

    def full(self, shape: Sequence[Dim] | Expr, value: float, dtype: ir.DataType) -> Expr:
        if not isinstance(shape, Expr) and not shape:
            return self.constant(value, dtype)
        return self.ConstantOfShape(shape, value=np.array([value], dtype.numpy()))

    def zeros_like(self, x: Expr, dtype: ir.DataType | None = None) -> Expr:
        return self.full([] if x.facts.shape == () else x.shape_tensor, 0, dtype or x.dtype).shaped_as(x)

    def arange(self, end: Dim, start: Dim = 0, step: Dim = 1) -> Expr:
        return self.Range(start, end, step)

    def where(self, condition: Expr, a: Operand, b: Operand) -> Expr:
        """A true selection. It costs five multiplications, so use it only where infinity or NaN can arise."""
        return self.Where(condition, a, b)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.Min(a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.Max(a, b)


def _is_float(facts: Facts | None) -> bool:
    return facts is not None and (facts.dtype is None or facts.dtype.is_floating_point())


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return tuple(value) if isinstance(value, list | range) else value


def _attribute(schema: onnx.defs.OpSchema, name: str, value: Any) -> ir.Attr:
    kind = ir.AttributeType(cast(Any, schema.attributes[name].type).value)
    return ir.Attr(name, kind, ir.Tensor(value) if isinstance(value, np.ndarray) else value)
