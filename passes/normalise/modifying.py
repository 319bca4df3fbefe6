"""The modifying-op check. A backward graph reads forward values, so nothing may overwrite them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import MODIFIES
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import describe, is_op, operator_name, subgraphs
from onnx_autodiff.compiler.graph.ports import bodies
from onnx_autodiff.compiler.options import Options

# The position of the input that each operator overwrites.
_IN_PLACE = {
    "com.microsoft::InPlaceAccumulator": 0,
    "com.microsoft::InPlaceAccumulatorV2": 0,
    "com.microsoft::InplaceClipGradNorm": 0,
    "com.microsoft::ZeroGradient": 0,
    "com.microsoft::SGDOptimizer": 1,
    "com.microsoft::SGDOptimizerV2": 1,
    "com.microsoft::AdamOptimizer": 2,
    "com.microsoft::AdamWOptimizer": 2,
    "com.microsoft::LambOptimizer": 5,
    "ai.onnx.preview.training::Adagrad": 2,
    "ai.onnx.preview.training::Adam": 2,
    "ai.onnx.preview.training::Momentum": 2,
}
_PAST = {
    "GroupQueryAttention": 3,
    "DecoderMaskedMultiHeadAttention": 5,
    "MultiHeadAttention": 6,
    "QAttention": 8,
}
_USUAL_PAST = 4


@dataclass(frozen=True)
class Modification:
    node: ir.Node
    cause: str
    # What is overwritten, as the graph in hand knows it, and the way from `node` out to that graph.
    value: ir.Value | None
    trail: str

    def __str__(self) -> str:
        return f"{describe(self.node)} {self.trail} ({self.cause})"


class Modifications:
    """What each graph overwrites. A call modifies whatever its callee does."""

    def __init__(self, model: ir.Model, options: Options) -> None:
        self._functions, self._supplied = model.functions, options.gradient
        self._opset = model.opset_imports.get("", 18)
        self._graphs: dict[ir.Graph, list[Modification]] = {}

    def of_graph(self, graph: ir.Graph) -> list[Modification]:
        if graph not in self._graphs:
            found = [change for node in graph for change in self._of_node(node)]
            self._graphs[graph] = list({(change.node, change.value): change for change in found}.values())
        return self._graphs[graph]

    def _of_node(self, node: ir.Node) -> list[Modification]:
        found = []
        for position, cause in _overwritten(node):
            value = node.inputs[position] if 0 <= position < len(node.inputs) else None
            target = f"its input {position}" + (f", '{value.name}'" if value else "")
            found.append(Modification(node, cause, value, f"overwrites {target}"))
        if node.op_identifier() in self._functions and operator_name(node) in self._supplied:
            return found
        # Scan-8 has other ports, and is not upgraded yet.
        run = [] if is_op(node, "Scan") and self._opset < 9 else bodies(node, self._functions)
        outside = {inner: outer for body in run for outer, inner in body.entries}
        for graph in [body.graph for body in run] or subgraphs(node):
            for change in self.of_graph(graph):
                if (outer := change.value and outside.get(change.value)) is None:
                    found.append(change)
                else:
                    trail = f"{change.trail}, which is '{outer.name}' at {describe(node)}"
                    found.append(replace(change, value=outer, trail=trail))
        return found


def _overwritten(node: ir.Node) -> list[tuple[int, str]]:
    found = []
    if operator_name(node) in _IN_PLACE:
        found.append((_IN_PLACE[operator_name(node)], "it works in place"))
    shared = node.attributes.get("past_present_share_buffer")
    if shared is not None and shared.value:
        found.append((_PAST.get(node.op_type, _USUAL_PAST), "it has past_present_share_buffer=1"))
    if (mark := node.metadata_props.get(MODIFIES)) is not None:
        try:
            found += [(int(position), f"it is marked {MODIFIES}") for position in mark.split(",")]
        except ValueError:
            raise AutodiffError(
                f"{describe(node)} has {MODIFIES}={mark!r}; that must be an input's position."
            ) from None
    return found


def refuse_modifying_nodes(model: ir.Model, options: Options) -> None:
    if changes := Modifications(model, options).of_graph(model.graph):
        raise AutodiffError(
            "This model overwrites tensors that its gradients may need:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Export it without in-place updates, or remove those nodes."
        )
