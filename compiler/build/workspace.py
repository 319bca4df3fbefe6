"""What a builder needs to add nodes to a model."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import Names, all_graphs, defined
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.quirks import Quirks
from onnx_autodiff.compiler.shapes.inference import Inference

_MOST_NAMED = 5


class Workspace:
    """A model with its shape inference, its free names and the warnings about it."""

    def __init__(self, model: ir.Model, options: Options, quirks: Quirks, inference: Inference) -> None:
        self.model, self.options, self.quirks, self.inference = model, options, quirks, inference
        self.names, self.node_names = Names.of_values(model), Names.of_nodes(model)
        self._source_names = frozenset(value.name for graph in all_graphs(model) for value in defined(graph))
        # Each warning, with the names of the nodes or tensors that it is about.
        self._warnings: dict[str, dict[str, None]] = {}

    def is_generated(self, item: ir.Value | ir.Node) -> bool:
        """Return whether the compiler added this value, or this node's first output."""
        return (item.outputs[0] if isinstance(item, ir.Node) else item).name not in self._source_names

    def warn(self, message: str, about: ir.Node | ir.Value | None = None) -> None:
        names = self._warnings.setdefault(message, {})
        if about is not None and about.name:
            names[about.name] = None

    @property
    def warnings(self) -> list[str]:
        return [
            f"{text} ({quoted(names, _MOST_NAMED)})." if names else f"{text}."
            for text, names in self._warnings.items()
        ]
