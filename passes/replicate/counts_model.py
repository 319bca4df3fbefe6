"""The small model that replicas run first, where the gradient model takes totals over all of them."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import INT64, Builder, prod
from onnx_autodiff.compiler.build.extract import extract
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.compiled import Compiled


def counting_model(compiled: Compiled) -> ir.Model:
    """Return the model of the counts that the losses divide by.

    Sizes are read from the inputs where that is provably the same, which spares the forward pass.
    """
    outputs = [x for x in compiled.model.graph.outputs if x.name in compiled.manifest.totals]
    model = extract(compiled.model, "counts", [], outputs)
    graph, op = model.graph, Builder(Context(model, compiled.options), prefix="counts")
    for value in graph.inputs:
        op.offer_sizes(op.wrap(value))
    for node in [node for node in graph if is_op(node, "Shape", "Size")]:
        if (shape := op.offered_shape(facts_of(operands(node)[0]))) is not None:
            part = shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
            substitute(op, node, [op.pack(part) if is_op(node, "Shape") else op.tensor(prod(shape), INT64)])
    return extract(model, "pruned", [], list(graph.outputs))
