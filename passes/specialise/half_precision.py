"""`--precision float16`: products and convolutions run in half precision, and all else as before.

The casts are part of the forward graph, so the ordinary rules make the backward products float16 too.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import all_graphs, is_op, prepend
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.base.results import Loss, Selection
from onnx_autodiff.passes.weights.trainable import judge_weights

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def multiply_in_half(context: Context, selection: Selection, loss: Loss) -> None:
    """It spares the loss, and what follows no learned weight: rotary angles and spectra need their digits."""
    top = context.model.graph
    learned = [weight for weight, verdict in judge_weights(context.model).items() if verdict.trained]
    eligible = context.activity.varied(top, [*learned, *selection.wrt]).difference(loss.tensors)
    halves: dict[ir.Value, ir.Value] = {}

    def half(op: Builder, value: ir.Value) -> Expr:
        """Cast each tensor once, where it is defined, so that no loop casts a weight again and again."""
        if value not in halves:
            caster = Builder(context, prefix=f"{value.name}/half")
            halves[value] = caster.wrap(value).cast(ir.DataType.FLOAT16).value
            if (producer := value.producer()) is not None:
                producer.append(caster.release())
            else:
                prepend(value.graph or context.model.graph, caster.release())
        return op.wrap(halves[value])

    for graph in list(all_graphs(context.model)):
        for node in list(graph):
            if _is_product(context, node) and (graph is not top or node.outputs[0] in eligible):
                op = Builder(context, prefix=str(node.name))
                inputs = [None if x is None else half(op, x) for x in node.inputs]
                result = op.emit(node.op_type, *inputs, **attribute_values(node))
                substitute(op, node, [result.cast(FLOAT)])
    if not halves:
        context.warn("--precision float16 finds no product of float32 tensors, and so changes nothing")


def _is_product(context: Context, node: ir.Node) -> bool:
    return (
        is_op(node, *_PRODUCTS)
        and facts_of(node.outputs[0]).dtype == FLOAT
        and node.op_type not in context.supplied
        and not context.effects.of_node(node)
    )
