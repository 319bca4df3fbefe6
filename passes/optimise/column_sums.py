"""Makes the sums that the compiler added accurate and fast: batch statistics, and a bias's gradient.

onnxruntime's ReduceSum keeps one running sum, or one for each vector lane, so a long sum is taken in blocks.
It has a fast kernel for the rows of a tensor only from some size on, which grows with the number of threads.
Below it, a product with ones is 3 to 40 times as fast, and above it still a little faster.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr, prod
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, product, roughly
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.passes.optimise.rewriting import rewrite
from onnx_autodiff.rules.common.blocked_sums import LONGEST_RUN, block_length

# With fewer columns, the extra nodes cost more than they save.
_FEWEST_COLUMNS = 16
_BLOCK = 256


def multiply_column_sums(training: TrainingModel) -> None:
    rewrite(training, _tuned_sum, "ReduceSum")


def _tuned_sum(op: Builder, node: ir.Node) -> Expr | None:
    x, *given = map(op.wrap, operands(node))
    axes, shape = given[0].ints if given else None, x.facts.shape
    if not axes or shape is None or x.facts.dtype != ir.DataType.FLOAT:
        return None
    axes = sorted(axis % x.rank for axis in axes)
    terms, result = product(shape[axis] for axis in axes), facts_of(node.outputs[0]).static_shape
    if axes == list(range(len(axes))) and result and math.prod(result) and op.context.options.tune == "cpu":
        is_narrow = math.prod(result) < _FEWEST_COLUMNS
        if terms == 1 or (_is_short(terms) and is_narrow):
            return None
        method = _padded_sums if is_narrow and len(axes) == 1 and roughly(terms) <= _BLOCK else _column_sums
        return method(x, prod(x.shape[: len(axes)]), math.prod(result)).reshape(result)
    # The last of the axes that are neighbours, such as an image's height and width.
    run = [axis for i, axis in enumerate(axes) if axes[-1] - axis == len(axes) - 1 - i]
    if block := _first_block(product(shape[axis] for axis in run)):
        total = _sum_in_blocks(x, run, block).sum(axes[: -len(run)], keepdims=True)
    elif run[0] > 0 and len(run) > 1 and not isinstance(shape[run[-1]], int):
        # With a dynamic width, the image's rows are the blocks.
        total = (
            x.sum(run[-1], keepdims=True).sum(run[:-1], keepdims=True).sum(axes[: -len(run)], keepdims=True)
        )
    else:
        return None
    return total if node.attributes.get_int("keepdims", 1) else total.squeeze(axes)


def _sum_in_blocks(x: Expr, axes: list[int], block: int) -> Expr:
    """Along neighbouring axes, which are kept."""
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    blocks = prod(x.shape[axis] for axis in axes) // block
    # A last axis of 1 would put ReduceSum on a slow path.
    columns = [prod(after)] if prod(after) != 1 else []
    sums = x.reshape([prod(before) * blocks, block, *columns]).sum(1)
    return sums.reshape([prod(before), blocks, *columns]).sum(1).reshape([*before, *[1] * len(axes), *after])


def _is_short(terms: Size) -> bool:
    return isinstance(terms, int) and terms <= LONGEST_RUN


def _first_block(terms: Size) -> int | None:
    block = block_length(terms) if roughly(terms) > LONGEST_RUN else None
    return None if block == terms else block


def _padded_sums(x: Expr, rows: Dim, columns: int) -> Expr:
    """For a few columns of a batch, which is usually short, and may be long."""
    op, blocks = x.op, rows // _BLOCK + 1
    zeros = op.full([blocks * _BLOCK - rows, columns], 0, x.dtype)
    return op.concat([x.reshape([rows, columns]), zeros]).reshape([blocks, _BLOCK, columns]).sum(1).sum(0)


def _column_sums(x: Expr, rows: Dim, columns: int) -> Expr:
    op = x.op
    while block := _first_block(op.size_of(rows)):
        rows = rows // block
        x = op.full([1, block], 1, x.dtype) @ x.reshape([block, rows * columns])
    # onnxruntime multiplies one row in one running sum, and two rows in blocks.
    copies = 1 if _is_short(op.size_of(rows)) else 2
    sums = op.full([copies, rows], 1, x.dtype) @ x.reshape([rows, columns])
    return sums if copies == 1 else sums.take(0)
