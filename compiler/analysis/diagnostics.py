"""Diagnostics: tells a malformed node from an internal error, once something has failed.

Nodes are not held to onnx's inference up front: it is slow, and rejects some that onnxruntime runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graph.graphs import all_nodes, describe, subgraphs
from onnx_autodiff.compiler.shapes.facts import input_facts
from onnx_autodiff.compiler.shapes.onnx_inference import objection

# What code raises when it relies on a rank, a length or a type that a node does not have.
_INTERNAL_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _fault(node: ir.Node, opsets: Mapping[str, int]) -> str | None:
    """Return why onnx rejects `node`, if it does."""
    return None if subgraphs(node) else objection(node, input_facts(node), opsets.get(node.domain, 1))


@contextlib.contextmanager
def explaining_rule_failures(node: ir.Node, opsets: Mapping[str, int] | None) -> Iterator[None]:
    """Turn a rule's internal error into `Unsupported`. It blames `node` only if onnx rejects that too.

    `opsets` is None for a node that is half rewritten, and so cannot be judged.
    """
    try:
        yield
    except _INTERNAL_ERRORS as error:
        if opsets is not None and (fault := _fault(node, opsets)):
            raise Unsupported(f"it is malformed: {fault}. Correct the model, or export it again") from error
        raise Unsupported(
            f"onnx-autodiff's rule for it failed ({type(error).__name__}: {error}). If onnxruntime runs the "
            "model, this is a bug in onnx-autodiff: run again with --debug for a traceback to report"
        ) from error


@contextlib.contextmanager
def blaming_malformed_nodes(model: ir.Model) -> Iterator[None]:
    """Turn a stage's internal error into an `AutodiffError` if onnx rejects some node of `model`."""
    try:
        yield
    except _INTERNAL_ERRORS as error:
        for node in all_nodes(model):
            if fault := _fault(node, model.opset_imports):
                raise AutodiffError(
                    f"The {describe(node)} is malformed: {fault}. Correct the model, or export it again."
                ) from error
        raise
