"""Explaining a failure that a malformed node has caused.

Nodes are not held to onnx's inference up front: it is slow, and rejects some that onnxruntime runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graphs import all_nodes, describe, subgraphs
from onnx_autodiff.compiler.shapes.facts import input_facts
from onnx_autodiff.compiler.shapes.fallback import objection

# What code raises when it relies on a rank, a length or a type that a node does not have.
_TRIPS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@contextlib.contextmanager
def refusing_misfits() -> Iterator[None]:
    """Around a rule for one node, which may take for granted that the node is well formed."""
    try:
        yield
    except _TRIPS as error:
        raise Unsupported(
            f"its inputs or attributes do not fit the operator ({type(error).__name__}: {error}). "
            "Correct the model; if onnxruntime runs it as it is, this is a bug in onnx-autodiff"
        ) from error


@contextlib.contextmanager
def blaming_malformed_nodes(model: ir.Model) -> Iterator[None]:
    """Around a pass. A failure stays as it is unless onnx rejects a node too."""
    try:
        yield
    except _TRIPS as error:
        for node in all_nodes(model):
            version = model.opset_imports.get(node.domain, 1)
            if not subgraphs(node) and (fault := objection(node, input_facts(node), version)):
                raise AutodiffError(
                    f"The {describe(node)} is malformed: {fault}. Correct the model, or export it again."
                ) from error
        raise
