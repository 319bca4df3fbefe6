"""Finds the quantized tensors: integers that stand for real numbers, unlike indices and sizes.

They carry a gradient, which a straight-through estimator passes across their rounding.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeGuard

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import reachable
from onnx_autodiff.compiler.autodiff.registry import RULES
from onnx_autodiff.compiler.graph.graphs import all_nodes, is_op, operator_name
from onnx_autodiff.compiler.graph.op_sets import COPYING
from onnx_autodiff.compiler.graph.ports import bodies
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of, input_facts, record

# On a wide integer that a Cast makes as codes. Nothing else would tell it from an index.
CODES = "autodiff.codes"
# Their results say where or how many, whatever their operands stand for.
_COUNTING = ("ArgMax", "ArgMin", "NonZero", "Shape", "Size")
# Only their first result holds values. The others are indices or zero points.
_FIRST_ONLY = ("DynamicQuantizeLinear", "MaxPool", "TopK", "Unique")
# Their rules hold for integers too, because they never multiply a gradient by a forward value.
_INTEGER_SAFE = (
    *COPYING,
    *("Add", "CastLike", "Clip", "Concat", "DepthToSpace", "DynamicQuantizeLinear", "GatherElements"),
    *("GatherND", "Max", "MaxPool", "Min", "Neg", "Pad", "Relu", "Resize", "SpaceToDepth", "Sub", "Where"),
)


def mark(value: ir.Value) -> None:
    record(value, replace(facts_of(value), quantized=True))


def mark_quantized(model: ir.Model) -> None:
    """Mark the results of quantizing operators, and the integers that are computed from them."""
    quantizers = list(filter(_quantizes, all_nodes(model)))
    flows = [(x, y) for x, y in _flows(model) if _is_code(x) and _is_code(y)] if quantizers else []
    made = [x for node in quantizers for x in node.outputs[:1] if _is_code(x)]
    read = [x for node in quantizers for x in node.inputs if _is_code(x)]
    made += filter(_is_cast_to_bytes, _closure(read, [(y, x) for x, y in flows]))
    for value in _closure(made, flows):
        mark(value)


def _closure(starts: Iterable[ir.Value], flows: Iterable[tuple[ir.Value, ir.Value]]) -> set[ir.Value]:
    onward = defaultdict(list)
    for source, value in flows:
        onward[source].append(value)
    return reachable(starts, onward)


def _is_cast_to_bytes(value: ir.Value) -> bool:
    """Return whether `value` ends a quantizer that is spelled out with Round, Clip and Cast."""
    node, dtype = value.producer(), facts_of(value).dtype
    if node is None or not is_op(node, "Cast", "CastLike") or dtype is None:
        return False
    if dtype.bitwidth > 8:
        return CODES in value.metadata_props
    source = input_facts(node)[0]
    return source is not None and source.dtype is not None and source.dtype.is_floating_point()


def computes_on_codes(node: ir.Node) -> bool:
    """Return whether `node` does integer arithmetic on quantized tensors that its rule does not cover."""
    return any(facts_of(x).quantized for x in node.outputs) and not (
        is_op(node, *_INTEGER_SAFE, "If", "Loop", "Scan") or _has_surrogate(node)
    )


def _has_surrogate(node: ir.Node) -> bool:
    rule = RULES.get(operator_name(node))
    return rule is not None and rule.surrogate is not None


def _quantizes(node: ir.Node) -> bool:
    # The name also catches quantizers without a rule, which must be refused and not passed over.
    return "Quantize" in node.op_type or (_has_surrogate(node) and node.domain != "ai.onnx.ml")


def _is_code(value: ir.Value | None) -> TypeGuard[ir.Value]:
    facts = Facts() if value is None else facts_of(value)
    # An empty vector is a barrier's token, and holds no value of the tensor that it waits for.
    return facts.dtype is not None and facts.dtype.is_integer() and facts.shape != (0,)


def _flows(model: ir.Model) -> Iterator[tuple[ir.Value | None, ir.Value]]:
    """Yield pairs of a tensor and one that is computed from its values."""
    for node in all_nodes(model):
        run = bodies(node, model.functions)
        for body in run:
            yield from body.entries
            yield from ((inner, outer) for outer, inner in body.exits if outer is not None)
            yield from ((state.next, state.current) for state in body.carried)
            yield from ((state.initial, state.final) for state in body.carried if state.final is not None)
        if not run and not is_op(node, *_COUNTING):
            results = node.outputs[:1] if is_op(node, *_FIRST_ONLY) else node.outputs
            yield from ((x, result) for x in node.inputs for result in results)
