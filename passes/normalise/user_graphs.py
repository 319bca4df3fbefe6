"""Loads a small model of the user's whose nodes are to be copied into the one being compiled."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_autodiff.compiler.build.workspace import Workspace
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.graph.graphs import all_nodes, describe, nested
from onnx_autodiff.compiler.graph.op_sets import CHANGED_MEANING
from onnx_autodiff.compiler.shapes.onnx_inference import schema_of
from onnx_autodiff.passes.normalise.normal_form import initializers_to_constants
from onnx_autodiff.passes.normalise.upgrade import upgrade


def load_user_graph(
    context: Workspace, source: onnx.ModelProto | str | os.PathLike[str], role: str
) -> tuple[ir.Graph, list[Path]]:
    """Return a graph of nodes alone that mean the same at the model's opset, and the files that were read."""
    try:
        loaded = load_model(source)
    except AutodiffError as error:
        raise AutodiffError(f"{role}: {error}") from error
    model = loaded.model
    try:
        InlinePass()(model)
    except (ir.passes.PassError, ValueError) as error:
        raise AutodiffError(f"{role}: its functions cannot be inlined ({error}).") from error
    upgrade(model)
    model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
    for graph in nested(model.graph):
        initializers_to_constants(graph)
    for node in all_nodes(model):
        theirs = model.opset_imports.get(node.domain, 1)
        ours = context.model.opset_imports.setdefault(node.domain, theirs)
        if not _same_meaning(node, theirs, ours):
            raise AutodiffError(
                f"{role} has opset {theirs}, and {describe(node)} differs at the model's. "
                f"Write it for opset {ours}."
            )
    return model.graph, loaded.files


def _same_meaning(node: ir.Node, theirs: int, ours: int) -> bool:
    written, read = (schema_of(node.domain, node.op_type, version) for version in (theirs, ours))
    if written is None or read is None:
        return written is None
    unchanged = written.since_version == read.since_version or node.op_type not in CHANGED_MEANING
    return unchanged and set(node.attributes) <= set(read.attributes)
