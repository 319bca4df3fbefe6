"""Layout propagation: images stay matrices from one convolution to the next, which become products.

Each rewritten tensor is still defined in its own layout, for whatever else reads it. The clean-up removes
the conversions that nothing reads.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.analysis.diagnostics import explaining_rule_failures
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graph.graphs import describe, is_op
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.base.results import Selection
from onnx_autodiff.passes.conv_layout.algorithms import best_algorithm, max_pool
from onnx_autodiff.passes.conv_layout.image_matrix import ImageMatrix, likely, per_channel
from onnx_autodiff.passes.conv_layout.scope import Scope, is_image
from onnx_autodiff.rules.image.windows import Windows, sliding
from onnx_autodiff.rules.nn.batch_norm import frozen_coefficients, is_frozen

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Sum", "Identity", "Relu", "LeakyRelu", "Clip", "Elu", "Selu"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish", "Softplus", "Tanh", "Erf", "Gelu"),
)
# A node's first output, and then its others.
Results = tuple[ImageMatrix, Sequence[Expr]]


def lay_out_images(context: Context, selection: Selection) -> None:
    scope = Scope(context, selection)
    layout = _Layout(Builder(context), scope)
    for value in context.model.graph.inputs:
        layout.op.offer_sizes(layout.op.wrap(value))
    for node in scope.nodes:
        try:
            with explaining_rule_failures(node, context.model.opset_imports):
                layout.visit(node)
        except Unsupported as error:
            raise AutodiffError(f"Cannot differentiate {describe(node)}: {error}.") from error
    context.forget_analyses()


def _wanted_channels_last(nodes: Sequence[ir.Node]) -> set[ir.Value | None]:
    """Return the tensors whose pixels will be gathered. All others are faster with the channels first."""
    wanted: set[ir.Value | None] = set()
    for node in reversed(nodes):
        if is_op(node, "Conv") and node.inputs[1] is not None:
            kernel = (facts_of(node.inputs[1]).shape or ())[2:]
            steps = (*kernel, *node.attributes.get_ints("strides", ()))
            if node.attributes.get_int("group", 1) == 1 and any(step != 1 for step in steps):
                wanted.add(node.inputs[0])
        elif is_op(node, "MaxPool") or node.outputs[0] in wanted:
            wanted.update(node.inputs)
    return wanted


class _Layout:
    def __init__(self, op: Builder, scope: Scope) -> None:
        self.op, self.scope = op, scope
        self.wanted_last = _wanted_channels_last(scope.nodes)
        self.matrices: dict[ir.Value, ImageMatrix] = {}

    def visit(self, node: ir.Node) -> None:
        output = node.outputs[0]
        with self.op.serving(node.name or node.op_type) as emitted:
            results = self.rewritten(node, [self.op.wrap(x) for x in node.inputs if x is not None])
            if results is None:
                # Sizes that were read on the way may serve a later node.
                node.prepend(self.op.release())
            else:
                substitute(self.op, node, [results[0].images(), *results[1]])
        placement.inherit(emitted, node, {})
        if results is not None and output not in self.scope.selected:
            self.matrices[output] = results[0]

    def rewritten(self, node: ir.Node, inputs: Sequence[Expr]) -> Results | None:
        if is_op(node, "Conv"):
            return self.conv(node, *inputs)
        x = next((self.matrices[x.value] for x in inputs if x.value in self.matrices), None)
        if x is None:
            return None
        if is_op(node, "BatchNormalization"):
            return self.batch_norm(node, x, inputs[1:])
        if is_op(node, "MaxPool") and len(node.outputs) == 1:
            y = max_pool(x, self.windows(node, inputs[0], node.attributes.get_ints("kernel_shape", ())))
            return None if y is None else (y, ())
        return self.elementwise(node, x) if is_op(node, *_ELEMENTWISE) else None

    def read(self, value: ir.Value, channels_last: bool) -> ImageMatrix:
        return self.matrices.get(value) or ImageMatrix.of(self.op.wrap(value), channels_last)

    def windows(self, node: ir.Node, x: Expr, kernel: Sequence[int]) -> Windows:
        given = attribute_values(node)
        layout = {name: given[name] for name in ("strides", "dilations", "pads", "auto_pad") if name in given}
        return sliding(x, self.op.wrap(node.outputs[0]), kernel, pool=is_op(node, "MaxPool"), **layout)

    def conv(self, node: ir.Node, x: Expr, w: Expr, bias: Expr | None = None) -> Results | None:
        # onnxruntime packs constant weights ahead of time, and is then hard to beat.
        if w.value not in self.scope.active or not is_image(x.value) or w.facts.static_shape is None:
            return None
        (filters, depth, *kernel), group = w.facts.static_shape, node.attributes.get_int("group", 1)
        windows = self.windows(node, x, kernel)
        algorithm = best_algorithm(likely(x.shape[0]), depth * group, filters, group, windows)
        if algorithm is None:
            return None
        images = self.read(x.value, x.value in self.wanted_last)
        return algorithm(images, w, bias, node.outputs[0] in self.wanted_last), ()

    def batch_norm(self, node: ir.Node, x: ImageMatrix, parameters: Sequence[Expr]) -> Results:
        if is_frozen(node):
            gain, offset = frozen_coefficients(self.op, node)
            return x.with_matrix(x.matrix * per_channel(gain, x.channels_last)).plus(offset), ()
        batch = x.matrix if x.channels_last else x.matrix.unsqueeze(0)
        y, *statistics = self.op.multi(node.op_type, 3, batch, *parameters, **attribute_values(node))
        return x.with_matrix(y.reshape_as(x.matrix)), statistics

    def elementwise(self, node: ir.Node, like: ImageMatrix) -> Results | None:
        shape = facts_of(node.outputs[0]).shape
        if any(x is not None and facts_of(x).shape not in (shape, (), (1,)) for x in node.inputs):
            return None
        operands = [None if x is None else self.operand(x, like.channels_last) for x in node.inputs]
        return like.with_matrix(self.op.emit(node.op_type, *operands, **attribute_values(node))), ()

    def operand(self, x: ir.Value, channels_last: bool) -> Expr:
        return (
            self.read(x, channels_last).with_layout(channels_last).matrix if is_image(x) else self.op.wrap(x)
        )
