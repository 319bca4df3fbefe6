"""NaN guards (strong zeros): an entry whose gradient is 0 passes on 0, even where its slope is infinite.

While a model's results are finite, each infinity or NaN inside it has been dropped or saturated on the way,
and so has a zero gradient. A guard costs several passes over memory, so this finds where one can matter.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import RULES
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands, operator_name
from onnx_autodiff.compiler.graph.ports import bodies

# How many operators an infinity is followed through. A formula is shorter, and a residual stream longer.
_REACH = 12
# These can give a finite result for an infinite operand.
_SATURATING = (
    "Atan", "Celu", "Div", "Elu", "Erf", "Exp", "HardSigmoid", "LogSoftmax", "Pow", "Reciprocal",
    "ReduceLogSumExp", "Selu", "Sigmoid", "Softmax", "Softplus", "Tanh",
)  # fmt: skip


def strong_zero(contribution: Expr, g: Expr) -> Expr:
    """Return `contribution`, with 0 for its NaNs where `g` is 0. Elsewhere it stays linear in `g`."""
    return g.op.where(g.op.IsNaN(contribution) & g.equals(0), 0, contribution).shaped_as(contribution)


def without_nan(x: Expr) -> Expr:
    x.op.offer_sizes(x)
    return replace(x, value=x.op.where(x.op.IsNaN(x), 0, x).value)


def may_be_singular(node: ir.Node) -> bool:
    """Return whether the result or the derivative of `node` can be infinite or NaN for finite operands."""
    rule = RULES.get(operator_name(node))
    return rule is not None and (rule.singular(node) or rule.non_finite(node))


class Guards:
    """The values of one graph that may hold an infinity or a NaN that its results do not show."""

    def __init__(self, context: Context, graph: ir.Graph, active: Collection[ir.Value]) -> None:
        self._context, self._graph = context, graph
        self._nodes = [node for node in graph if any(value in active for value in node.outputs)]
        # Softmax gives NaN for a query that sees no key, and the layers after it keep that to its row.
        self.nan_rows = self._hidden(
            self._from_masked_rows(),
            lambda node: self._drops(node) and not is_op(node, "Relu"),  # Relu(NaN) is NaN.
            passes=lambda _: True,
        )
        self.non_finite = self.nan_rows | self._hidden(
            self._from_singular_nodes(),
            lambda node: self._drops(node) or is_op(node, *_SATURATING),
            passes=lambda node: not _reduces(node),
        )

    def _from_singular_nodes(self) -> set[ir.Value]:
        reach: dict[ir.Value, int] = {}
        for node in self._nodes:
            inherited = max((reach.get(x, 0) for x in node.inputs if x is not None), default=0) - 1
            if (left := _REACH if may_be_singular(node) else 0 if _reduces(node) else inherited) > 0:
                reach.update(dict.fromkeys(node.outputs, left))
        return set(reach)

    def _from_masked_rows(self) -> set[ir.Value]:
        origins: dict[ir.Value | None, set[ir.Node]] = {}
        spread: set[ir.Node] = set()
        for node in self._nodes:
            incoming = [origins.get(x, set()) for x in node.inputs]
            if is_op(node, "MatMul"):
                # Self-attention carries the NaN into every row, so that the model is of no use there.
                spread |= incoming[0] & incoming[1]
            found = incoming[1] & incoming[2] if is_op(node, "Where") else set().union(*incoming)
            # A decomposition sees to its own rows.
            is_source = not self._context.is_generated(node)
            if _is_softmax(node) and is_source and self._may_be_masked(node):
                found.add(node)
            if found := found - spread:
                origins.update(dict.fromkeys(node.outputs, found))
        return {value for value, found in origins.items() if value is not None and found - spread}

    def _may_be_masked(self, softmax: ir.Node) -> bool:
        """Return whether an infinity can reach the scores: from a constant, a logarithm or what is fed."""
        pending, seen = operands(softmax), set()
        while pending:
            value = pending.pop()
            if value in seen or (value.dtype is not None and not value.dtype.is_floating_point()):
                continue
            seen.add(value)
            node = value.producer()
            if node is None or is_op(node, "Constant", "ConstantOfShape"):
                if _may_hold_infinity(value):
                    return True
            elif is_op(node, "Log") or bodies(node, self._context.model.functions):
                return True
            elif not _reduces(node):
                pending += operands(node)
        return False

    def _drops(self, node: ir.Node) -> bool:
        rule = RULES.get(operator_name(node))
        return bool(bodies(node, self._context.model.functions)) or (rule is not None and rule.selects)

    def _hidden(
        self, suspects: set[ir.Value], hides: Callable[[ir.Node], bool], passes: Callable[[ir.Node], bool]
    ) -> set[ir.Value]:
        """Return the suspects that reach a node that `hides` them.

        What a subgraph returns may be hidden outside.
        """
        found = set() if self._graph is self._context.model.graph else set(self._graph.outputs)
        for node in reversed(self._nodes if suspects else []):
            if hides(node) or (passes(node) and not found.isdisjoint(node.outputs)):
                found.update(operands(node))
        return suspects & found


def _is_softmax(node: ir.Node) -> bool:
    """Return whether `node` is a softmax, or the Exp of one that is written out."""
    is_summed = is_op(node, "Exp") and any(is_op(reader, "ReduceSum") for reader in node.successors())
    return is_summed or is_op(node, "Softmax", "LogSoftmax")


def _reduces(node: ir.Node) -> bool:
    rule = RULES.get(operator_name(node))
    return rule is not None and rule.reduces


def _may_hold_infinity(value: ir.Value) -> bool:
    if (node := value.producer()) is not None:
        stored = [x.value for x in node.attributes.values() if not x.is_ref()]
        return any(np.isinf(np.asarray(x, np.float32)).any() for x in stored)
    return value.const_value is None or bool(np.isinf(value.const_value.numpy()).any())
