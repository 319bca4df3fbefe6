"""Scheduling barriers. ONNX has no control edges, so one node waits for others by a data dependency.

A Reshape to a tensor's own shape costs nothing, and an empty slice of any tensor can be part of that shape.
onnxruntime neither folds this nor sees through it when it merges equal nodes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import replace_input
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of


def can_be_waited_for(value: ir.Value) -> bool:
    facts = facts_of(value)
    return bool(value.name) and facts.dtype is not None and facts.data is None and not facts.containers


def token(op: Builder, values: Iterable[ir.Value]) -> Expr:
    """Return a barrier token: an empty vector that exists once all of `values` do."""
    flat, start = op.pack([-1]).value, op.pack([0]).value
    parts = []
    for value in values:
        dtype = facts_of(value).dtype
        vector = _unfolded(op, "Reshape", [value, flat], Facts(dtype))
        empty = _unfolded(op, "Slice", [vector, start, start], Facts(dtype, (0,)))
        parts.append(_unfolded(op, "Cast", [empty], Facts(INT64, (0,)), ir.AttrInt64("to", INT64)))
    return op.wrap(_unfolded(op, "Concat", parts, Facts(INT64, (0,)), ir.AttrInt64("axis", 0)))


def wait_for(op: Builder, node: ir.Node, index: int, until: Expr) -> None:
    """Let `node` have its input `index` only once the token `until` exists."""
    value = node.inputs[index]
    assert value is not None
    shape = op.Shape(op.wrap(value))
    delayed = _unfolded(op, "Concat", [shape.value, until.value], shape.facts, ir.AttrInt64("axis", 0))
    replace_input(
        node, index, _unfolded(op, "Reshape", [value, delayed], facts_of(value), ir.AttrInt64("allowzero", 1))
    )


def _unfolded(
    op: Builder, op_type: str, inputs: Sequence[ir.Value], facts: Facts, *attributes: ir.Attr
) -> ir.Value:
    """Append a node without constant folding, which would see that it changes nothing."""
    return op.append(ir.Node("", op_type, inputs, attributes), [facts])[0].value
