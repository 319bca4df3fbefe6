"""Constant folding on request, for a value whose contents shape inference does not follow."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import Effects
from onnx_autodiff.compiler.graph.graphs import operands, subgraphs
from onnx_autodiff.compiler.shapes.facts import Array, facts_of

_MOST_VALUES, _MOST_ENTRIES = 64, 2**22


def folded(value: ir.Value, model: ir.Model) -> Array | None:
    """Return the contents of `value`, if a few nodes compute them from constants alone."""
    leaves: dict[ir.Value, Array] = {}
    nodes: dict[ir.Node, None] = {}
    seen: set[ir.Value] = set()
    effects = Effects(model.functions)

    def is_fixed(x: ir.Value) -> bool:
        if x in seen:
            return True
        seen.add(x)
        facts, node = facts_of(x), x.producer()
        if facts.static_shape is None or math.prod(facts.static_shape) > _MOST_ENTRIES or x.is_graph_input():
            return False
        if facts.constant is not None:
            leaves[x] = facts.constant
        elif x.is_initializer() and x.const_value is not None:
            leaves[x] = x.const_value.numpy()
        elif node is None or node.domain or subgraphs(node) or effects.of_node(node):
            return False
        elif len(seen) <= _MOST_VALUES and all(map(is_fixed, operands(node))):
            nodes[node] = None
        else:
            return False
        return True

    if not is_fixed(value):
        return None
    from onnx.reference import ReferenceEvaluator  # Slow to load, and seldom needed.

    known = {str(x.name): contents for x, contents in leaves.items()}
    try:
        for node in nodes:
            evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(model.opset_imports))
            with np.errstate(all="ignore"):
                known |= evaluator.run(None, known, intermediate=True)
    # Its kernels raise errors of any kind. The runtime will then compute the value, or say why it cannot.
    except Exception:
        return None
    return np.asarray(known[str(value.name)])
