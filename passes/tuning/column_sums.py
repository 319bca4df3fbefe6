"""Sums the rows of a tensor by a product with ones, as for a bias's gradient.

onnxruntime's ReduceSum has a fast kernel for this only from some size on, which grows with the number of
threads. Below it, the product is 3 to 40 times as fast, and above it still a little faster.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.expr import Expr, prod
from onnx_autodiff.compiler.graphs import operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.job import Job
from onnx_autodiff.passes.tuning.rewriting import rewrite

# With fewer columns, the extra nodes cost more than they save.
_FEWEST_COLUMNS = 16


def multiply_column_sums(job: Job) -> None:
    if job.options.tune == "cpu":
        rewrite(job, _by_ones, "ReduceSum")


def _by_ones(op: Builder, node: ir.Node) -> Expr | None:
    x, *given = map(op.wrap, operands(node))
    axes, result = given[0].ints if given else None, facts_of(node.outputs[0]).static_shape
    if not axes or result is None or x.facts.shape is None or x.facts.dtype != ir.DataType.FLOAT:
        return None
    columns = math.prod(result)
    if sorted(axes) != list(range(len(axes))) or columns < _FEWEST_COLUMNS:
        return None
    rows = prod(x.shape[: len(axes)])
    return (
        None if rows == 1 else (op.full([1, rows], 1, x.dtype) @ x.reshape([rows, columns])).reshape(result)
    )
