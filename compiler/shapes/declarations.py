"""How far a file's declarations are believed.

An exporter writes down the shapes of the one run that it traced, and no runtime enforces them. So they only
fill in what cannot be inferred.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.graph.op_sets import COPYING
from onnx_autodiff.compiler.shapes.facts import Facts, declared, facts_of, with_symbolic_data
from onnx_autodiff.compiler.shapes.operators import ARITHMETIC, REDUCTIONS, UNARY
from onnx_autodiff.compiler.shapes.sizes import unknown

# Their gradients work at any rank, or they have none.
_AT_ANY_RANK = (
    *f"{UNARY} {ARITHMETIC} {REDUCTIONS} CastLike Pow Where".split(),
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"),
    *(*COPYING, "Concat", "Pad"),
    *("CumSum", "Dropout", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax", "TopK"),
)


def completed(facts: Facts, value: ir.Value, inputs: Sequence[Facts | None]) -> Facts:
    """Return the inferred `facts` of an output, with its declared type and rank where those are missing."""
    if facts.shape is None and any(x is not None and x.rank_varies for x in inputs):
        facts = replace(facts, rank_varies=True)
    lacks_rank = facts.shape is None and value.shape is not None and not (facts.empty or facts.items)
    takes_rank = lacks_rank and (not facts.rank_varies or _rank_is_needed(value))
    if facts.dtype is None or takes_rank:
        stated = declared(value)
        containers = facts.containers or stated.containers
        shape = tuple(unknown() for _ in stated.shape or ()) if takes_rank else facts.shape
        ragged = frozenset(range(len(shape or ())) if "sequence" in containers else ())
        varies = facts.rank_varies and not takes_rank
        facts = Facts(facts.dtype or stated.dtype, shape, None, containers, ragged, rank_varies=varies)
    return with_symbolic_data(facts)


def _rank_is_needed(value: ir.Value) -> bool:
    """Return whether a reader could not be differentiated without it.

    Then the traced rank is better than none.
    """
    return not all(
        is_op(node, *_AT_ANY_RANK) or (index == 0 and _is_linear_layer(node)) for node, index in value.uses()
    )


def _is_linear_layer(node: ir.Node) -> bool:
    return is_op(node, "MatMul") and node.inputs[1] is not None and facts_of(node.inputs[1]).rank == 2


def of_unknown_operator(value: ir.Value, inputs: Sequence[Facts | None]) -> Facts:
    """Return the declared facts.

    Where fixed sizes are said to come from dynamic ones, some are of one run only.
    """
    stated, given = declared(value), [x for x in inputs if x is not None]
    if stated.static_shape is None or all(x.static_shape is not None for x in given):
        return stated
    fixed = {size for x in given for size in x.shape or () if isinstance(size, int) and size > 1}
    return replace(stated, shape=tuple(n if n in fixed else unknown() for n in stated.static_shape))
