"""Finds the labels that a classifier declares for its classes, as scikit-learn's converter writes them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op, operands, operator_name
from onnx_autodiff.compiler.graph.op_sets import VIEWS, source_through
from onnx_autodiff.compiler.shapes.inference import attribute_values, constant_tensor

_LOOKUPS = ("Gather", "ai.onnx.ml::ArrayFeatureExtractor")


def declared_labels(graph: ir.Graph) -> list[Any]:
    """Return the label of each class, or nothing."""
    sources = (node for output in graph.outputs if (node := _source(output).producer()) is not None)
    found: list[Any] = next(filter(None, map(_declared, sources)), [])
    return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in found]


def unzipped(value: ir.Value) -> ir.Value:
    """Return the scores that a ZipMap pairs with labels in `value`, or else `value` itself."""
    node = _source(value).producer()
    return operands(node)[0] if node is not None and operator_name(node) == "ai.onnx.ml::ZipMap" else value


def _source(value: ir.Value) -> ir.Value:
    return source_through(value, *VIEWS, "Cast")


def _declared(node: ir.Node) -> list[Any]:
    """The attribute of a ZipMap or a classifier, or the table in which an ArgMax is looked up."""
    if operator_name(node) not in _LOOKUPS:
        return next(
            (list(x) for name, x in attribute_values(node).items() if "classlabels" in name and x), []
        )
    table, index = map(_source, operands(node))
    # A classifier with one score compares it with 0.
    if not is_op(index.producer(), "ArgMax", "Greater"):
        return []
    source = table.producer()
    if (tensor := table.const_value or constant_tensor(source)) is None:
        return list(source.attributes.get_strings("value_strings", ())) if source else []
    return [] if tensor.dtype.is_floating_point() else list(tensor.numpy().ravel().tolist())
