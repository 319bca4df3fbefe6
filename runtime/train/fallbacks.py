"""Says which nodes of a step a provider has left to the CPU."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import all_nodes, is_op, operands
from onnx_autodiff.compiler.messages import counted, listing
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.runtime.engine.ort import Session

_MOST_NAMES = 3


class Fallbacks:
    """Gathers them from the sessions of a step. Sizes, indices and scalars belong on the host."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        self._minor = 0
        self._is_known = True

    def add(self, model: ir.Model, session: Session) -> None:
        left = session.nodes_on_cpu()
        self._is_known = left is not None
        minor = {node.name for node in all_nodes(model) if not _reads_floats(node)}
        for name, op_type in left or ():
            if name in minor:
                self._minor += 1
            else:
                self._names[op_type].append(f"'{name}'")

    def lines(self) -> list[str]:
        if not self._is_known:
            return ["not known; onnxruntime tells from 1.24 on"]
        lines = [f"{op_type}: {listing(names, _MOST_NAMES)}" for op_type, names in self._names.items()]
        return [
            *lines,
            f"{'' if lines else 'only '}{counted(self._minor, 'node')} on sizes, indices and scalars",
        ]


def _reads_floats(node: ir.Node) -> bool:
    return not is_op(node, "Shape", "Size") and any(
        (facts.dtype is None or facts.dtype.is_floating_point()) and facts.static_shape not in ((), (0,))
        for facts in map(facts_of, operands(node))
    )
