"""Finds where a zero in a gradient could meet an infinite derivative, so that only there it is guarded."""

from __future__ import annotations

from collections.abc import Callable, Collection

import onnx_ir as ir

from onnx_autodiff.compiler.graphs import is_op, operands, operator_name
from onnx_autodiff.compiler.registry import RULES

_DEPTH = 6


def is_singular(node: ir.Node) -> bool:
    rule = RULES.get(operator_name(node))
    return rule is not None and rule.singular(node)


def may_be_steep(node: ir.Node) -> bool:
    """Whether the derivative of `node` can be infinite, at a singular point or by overflow."""
    return is_op(node, "Exp") or is_singular(node)


def comes_from(
    value: ir.Value | None, test: Callable[[ir.Node], bool], active: Collection[ir.Value], depth: int = _DEPTH
) -> bool:
    """Whether `test` holds for one of the elementwise operators that compute `value`."""
    node = value.producer() if value is not None and value in active and depth else None
    rule = None if node is None else RULES.get(operator_name(node))
    if node is None or rule is None or not rule.elementwise:
        return False
    return test(node) or any(comes_from(operand, test, active, depth - 1) for operand in operands(node))
