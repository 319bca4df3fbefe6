"""Finds the logits behind a tensor that already went through Softmax, LogSoftmax or Sigmoid."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.expr import Expr, widened
from onnx_autodiff.compiler.graphs import describe, is_op
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import Sizes, product

SOFTMAXES = ("Softmax", "LogSoftmax")
_KEEP_ENTRIES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def last_activation(value: ir.Value) -> ir.Node | None:
    """The Softmax, LogSoftmax or Sigmoid whose entries `value` holds, if there is one."""
    node = value.producer()
    while node is not None and is_op(node, *_KEEP_ENTRIES) and (source := node.inputs[0]) is not None:
        dtype = facts_of(source).dtype
        node = source.producer() if dtype is not None and dtype.is_floating_point() else None
    return node if is_op(node, *SOFTMAXES, "Sigmoid") else None


def logits_before(activation: ir.Node, output: Expr, axis: int) -> Expr:
    """What went into `activation`, in the shape of `output`, whose classes lie along `axis`."""
    assert activation.inputs[0] is not None
    logits = widened(output.op.wrap(activation.inputs[0]))
    if is_op(activation, *SOFTMAXES):
        own = activation.attributes.get_int("axis", -1)
        alike = _axes_like(logits.facts.shape, own, output.facts.shape or ())
        if not alike:
            logits = output.op.LogSoftmax(logits, axis=own)
        elif axis not in alike:
            raise AutodiffError(
                f"{describe(activation)} has its classes along axis {alike[0]} of '{output.value.name}', "
                f"and the loss along axis {axis}. Add axis={alike[0]}."
            )
    return logits.reshape_as(output)


def _axes_like(before: Sizes | None, axis: int, after: Sizes) -> list[int]:
    """The axes that provably run through the same entries after a reshape as `axis` did before it."""
    if not before:
        return []
    run = before[axis], product(before[axis % len(before) + 1 :])
    return [index for index, size in enumerate(after) if (size, product(after[index + 1 :])) == run]
