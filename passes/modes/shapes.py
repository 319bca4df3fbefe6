"""Reads shapes from other tensors of the same sizes, so that a value is not computed for its shape alone."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr, prod
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.build.workspace import Workspace
from onnx_autodiff.compiler.graph.graphs import captures, is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, Symbol, of_atom


class SizeReader:
    """Computes symbolic sizes from the shapes and contents of the values that it was offered."""

    def __init__(self, op: Builder, values: Iterable[ir.Value] = ()) -> None:
        self._op = op
        # A value, a position, and whether that is in its shape or in its contents.
        self._places: dict[Size, tuple[ir.Value, int, bool]] = {}
        self.offer(values)

    def offer(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if value.name and not (facts := facts_of(value)).containers:
                for sizes, is_shape in (facts.shape, True), (facts.entries, False):
                    for position, size in enumerate(sizes or ()):
                        if isinstance(size, Symbol):
                            self._places.setdefault(size, (value, position, is_shape))

    def knows(self, size: Size) -> bool:
        return (
            isinstance(size, int)
            or size in self._places
            or all(of_atom(atom) in self._places for atoms in size.terms for atom in atoms)
        )

    def read(self, size: Size) -> Dim:
        if isinstance(size, int):
            return size
        if size not in self._places:
            return sum(prod([n, *(self.read(of_atom(x)) for x in atoms)]) for atoms, n in size.terms.items())
        value, position, is_shape = self._places[size]
        x = self._op.wrap(value)
        return (self._op.Shape(x) if is_shape else x.cast(INT64).reshape([-1])).take(position)


def dependents(context: Workspace, graph: ir.Graph, roots: Iterable[ir.Value]) -> list[ir.Node]:
    """Return the nodes that depend on `roots`, after freeing those that only need a shape known elsewhere."""
    op, dependent, found = Builder(context, prefix="shape"), set(roots), []
    given = [*graph.inputs, *graph.initializers.values(), *captures(graph)]
    reader = SizeReader(op, (x for x in given if x not in dependent))
    for node in list(graph):
        outputs = list(node.outputs)
        if dependent.isdisjoint(operands(node)):
            reader.offer(outputs)
        elif (measured := _measured(op, reader, node)) is not None:
            substitute(op, node, [measured])
        else:
            dependent.update(outputs)
            found.append(node)
    return found


def _measured(op: Builder, reader: SizeReader, node: ir.Node) -> Expr | None:
    """Return the result of a Shape or a Size, without reading its operand."""
    if not is_op(node, "Shape", "Size") or (shape := facts_of(operands(node)[0]).shape) is None:
        return None
    shape = shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
    if not all(map(reader.knows, shape)):
        return None
    sizes = list(map(reader.read, shape))
    return op.pack(sizes) if node.op_type == "Shape" else op.tensor(prod(sizes))
