"""Where the compiler added a node that onnxruntime has no kernel for, computes it in a type that has one.

float16 needs nothing here: onnxruntime widens it by itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.base.results import TrainingModel

_T = ir.DataType
_SINGLE_PRECISION_ONLY = (
    "Acos Acosh Asin Asinh Atan Atanh AveragePool Col2Im Conv ConvTranspose Cosh Det Erf GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool Hardmax InstanceNormalization LRN LpPool MaxUnpool NonZero Resize Sinh Tan"
)
# For an operator and a type that a runtime lacks, the type to compute in.
KernelGaps: TypeAlias = Mapping[tuple[str, ir.DataType], ir.DataType]
FALLBACK_TYPES: KernelGaps = {
    **{(op_type, _T.DOUBLE): _T.FLOAT for op_type in _SINGLE_PRECISION_ONLY.split()},
    ("Where", _T.BOOL): _T.UINT8,
    ("Gemm", _T.INT32): _T.DOUBLE,
    ("Gemm", _T.INT64): _T.DOUBLE,
    ("Relu", _T.INT64): _T.DOUBLE,
}


def fill_kernel_gaps(training: TrainingModel, gaps: KernelGaps) -> None:
    context = training.context
    for node in training.nodes:
        # A selection's type is that of its branches.
        first = 1 if is_op(node, "Where") else 0
        if node.domain or len(node.inputs) <= first or (x := node.inputs[first]) is None:
            continue
        dtype, is_added = facts_of(x).dtype, context.is_generated(node)
        if is_added and dtype is not None and (node.op_type, dtype) in gaps:
            _compute_in_fallback(Builder(context), node, dtype, gaps[node.op_type, dtype], first)


def _compute_in_fallback(
    op: Builder, node: ir.Node, dtype: ir.DataType, fallback: ir.DataType, first: int
) -> None:
    with op.serving(node.name or node.op_type) as emitted:
        inputs = [None if value is None else op.wrap(value) for value in node.inputs]
        inputs[first:] = [
            x.cast(fallback) if x is not None and x.facts.dtype == dtype else x for x in inputs[first:]
        ]
        result = op.emit(node.op_type, *inputs, **attribute_values(node))
        output = op.wrap(node.outputs[0])
        substitute(op, node, [result.cast(output.dtype).shaped_as(output)])
    placement.inherit(emitted, node, {})
