"""Writes a large Softplus out. onnxruntime's kernel takes one entry at a time, and three times as long."""

from __future__ import annotations

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.autodiff.residuals import keeps_forward_model
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import product, roughly
from onnx_autodiff.passes.base.results import TrainingModel

_FEWEST_ENTRIES = 2**12


def vectorise_softplus(training: TrainingModel) -> None:
    options = training.options
    # The strategies that recompute promise the forward model as it was.
    if options.tune != "cpu" or keeps_forward_model(options):
        return
    for node in training.nodes:
        if not is_op(node, "Softplus") or training.context.effects.of_node(node):
            continue
        facts = facts_of(node.outputs[0])
        if facts.dtype == FLOAT and roughly(product(facts.shape or ())) >= _FEWEST_ENTRIES:
            op = Builder(training.context)
            with op.serving(node.name or node.op_type) as emitted:
                substitute(op, node, [op.known_as(_softplus(op.wrap(operands(node)[0])), facts)])
            placement.accompany(emitted, node)


def _softplus(x: Expr) -> Expr:
    """m + log(exp(-m) + exp(x - m)) holds for every m, so the kinks cancel in its derivatives."""
    op, m = x.op, x.op.Relu(x)
    a, b = op.Exp(-m), op.Exp(op.Clip(x, None, 0))
    total = a + b
    # What the sum rounded away, which far below 0 is the whole result.
    return m + (op.Log(total) + (b - (total - a)) / total)
