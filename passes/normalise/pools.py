"""Respells the pools, and the ConvTranspose, for which onnx infers another size than onnxruntime computes.

With `ceil_mode`, the kernel drops a last window that would start in the padding, which onnx counts before
opset 22. It also works out SAME padding without the dilations, and with the output padding. Yet onnxruntime
folds Shape nodes and plans its buffers by onnx's inference.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import END, Builder
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import all_nodes, describe, is_op, operands, replace_input
from onnx_autodiff.compiler.shapes.facts import facts_of, input_facts
from onnx_autodiff.compiler.shapes.onnx_inference import ask_onnx
from onnx_autodiff.compiler.shapes.spatial import same_pool_padding

_FIRST_OPSET_THAT_DROPS = 22


def respell_pools(context: Context) -> None:
    for node in list(all_nodes(context.model)):
        if not is_op(node, "AveragePool", "ConvTranspose", "LpPool", "MaxPool"):
            continue
        inferred = ask_onnx(node, input_facts(node), context.model.opset_imports[""])
        is_disputed = inferred is not None and inferred[0].contradicts(facts_of(node.outputs[0]))
        if is_op(node, "ConvTranspose"):
            if is_disputed:
                _spell_out_trimming(node)
        elif is_disputed:
            _respell(Builder(context), node)
        elif (
            node.attributes.get_int("ceil_mode") and context.model.opset_imports[""] < _FIRST_OPSET_THAT_DROPS
        ):
            _round_down(node)


def _per_axis(node: ir.Node, rank: int) -> list[Sequence[int]]:
    return [node.attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations")]


def _round_down(node: ir.Node) -> None:
    """Replace `ceil_mode` by padding as far as a last window can overhang, for sizes that are not known yet.

    An average that counts its padding can only do so where that takes no more of it.
    """
    attributes, kernel = node.attributes, node.attributes.get_ints("kernel_shape", ())
    pads, rank = attributes.get_ints("pads", ()), len(kernel)
    strides, dilations = _per_axis(node, rank)
    if len(pads) != 2 * rank or len(strides) != rank or set(dilations) != {1}:
        return
    axes = list(zip(pads[rank:], strides, kernel, strict=True))
    ends = [min(after + stride - 1, width - 1) for after, stride, width in axes]
    may_drop = any(after + stride > width for after, stride, width in axes)
    keeps_counts = not attributes.get_int("count_include_pad") or ends == list(pads[rank:])
    if may_drop and keeps_counts and attributes.get_string("auto_pad", "NOTSET") == "NOTSET":
        del attributes["ceil_mode"]
        attributes["pads"] = ir.AttrInt64s("pads", [*pads[:rank], *ends])


def _spell_out_trimming(node: ir.Node) -> None:
    """Replace SAME padding by the `pads` that onnxruntime works out for it."""
    attributes, weight = node.attributes, facts_of(operands(node)[1]).static_shape
    auto_pad = attributes.get_string("auto_pad", "NOTSET")
    if weight is None or "output_shape" in attributes or not auto_pad.startswith("SAME"):
        return
    kernel = weight[2:]
    extras = attributes.get_ints("output_padding", [0] * len(kernel))
    axes = zip(kernel, *_per_axis(node, len(kernel)), extras, strict=True)
    totals = [max((width - 1) * dilation + 1 + extra - stride, 0) for width, stride, dilation, extra in axes]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    del attributes["auto_pad"]
    attributes["pads"] = ir.AttrInt64s(
        "pads", smaller + larger if auto_pad == "SAME_UPPER" else larger + smaller
    )


def _respell(op: Builder, node: ir.Node) -> None:
    """Rewrite a pool to the same windows, on a padded input that ends where the last window does."""
    attributes, shape = node.attributes, facts_of(operands(node)[0]).shape or ()
    kernel, auto_pad = attributes.get_ints("kernel_shape", ()), attributes.get_string("auto_pad", "NOTSET")
    rank, counts = len(kernel), (facts_of(node.outputs[0]).shape or ())[2:]
    strides, dilations = _per_axis(node, rank)
    pads = list(attributes.get_ints("pads", ()) if auto_pad == "NOTSET" else ()) or [0] * 2 * rank
    rounds_up = False
    for i, (size, count) in enumerate(zip(shape[2:], counts, strict=True)):
        if not isinstance(size, int) or not isinstance(count, int):
            if auto_pad.startswith("SAME"):
                return
            rounds_up |= strides[i] > 1
            continue
        if auto_pad.startswith("SAME"):
            pads[i], pads[rank + i] = same_pool_padding(size, kernel[i], strides[i], auto_pad)
        overhang = (count - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 - pads[i] - size
        rounds_up |= overhang > pads[rank + i]
        pads[rank + i] = min(pads[rank + i], overhang)
    if not rounds_up:
        # Rounding down leaves out the entries behind the last window by itself.
        attributes.pop("ceil_mode", None)
        pads[rank:] = [max(n, 0) for n in pads[rank:]]
    attributes.pop("auto_pad", None)
    attributes["pads"] = ir.AttrInt64s("pads", [max(n, 0) for n in pads])
    if min(pads) < 0:
        _crop_input(op, node, pads[:rank], pads[rank:])


def _crop_input(op: Builder, node: ir.Node, before: Sequence[int], after: Sequence[int]) -> None:
    """Slice the input for negative padding, which no attribute can express."""
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise AutodiffError(
            f"onnx and onnxruntime disagree on the size of the indices of {describe(node)}, whose stride "
            "is larger than its kernel. Export the model with explicit pads, at opset 22 or later."
        )
    starts, ends = [max(-n, 0) for n in before], [n if n < 0 else END for n in after]
    with op.serving(node.name or node.op_type) as emitted:
        cropped = op.Slice(op.wrap(operands(node)[0]), starts, ends, list(range(2, 2 + len(starts))))
    node.prepend(op.release())
    replace_input(node, 0, cropped.value)
    placement.inherit(emitted, node, {})
