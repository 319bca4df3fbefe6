"""Says which nodes of a step a provider has left to the CPU."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import all_nodes, is_op, operands
from onnx_autodiff.compiler.messages import counted, listing
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.runtime.engine.ort import Session

_MOST_NAMES = 3


def describe_fallbacks(model: ir.Model, session: Session) -> list[str]:
    """Return a line for each operator that reads float tensors there. Sizes belong on the host."""
    if (left := session.nodes_on_cpu()) is None:
        return ["not known; onnxruntime tells from 1.24 on"]
    minor = {node.name for node in all_nodes(model) if not _reads_floats(node)}
    names: dict[str, list[str]] = defaultdict(list)
    for name, op_type in left:
        if name not in minor:
            names[op_type].append(f"'{name}'")
    lines = [f"{op_type}: {listing(found, _MOST_NAMES)}" for op_type, found in names.items()]
    others = len(left) - sum(map(len, names.values()))
    return [*lines, f"{'' if lines else 'only '}{counted(others, 'node')} on sizes, indices and scalars"]


def _reads_floats(node: ir.Node) -> bool:
    return not is_op(node, "Shape", "Size") and any(
        (facts.dtype is None or facts.dtype.is_floating_point()) and facts.static_shape not in ((), (0,))
        for facts in map(facts_of, operands(node))
    )
