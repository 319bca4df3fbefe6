"""Operators that rearrange a tensor or repeat its entries."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Dim, Expr
from onnx_autodiff.rules.tensor.index import scatter_traced
from onnx_autodiff.rules.tensor.slicing import entry


@vjp("Reshape", "Flatten")
def reshape(
    s: Site, g: Expr, x: Expr, shape: Expr | None = None, *, allowzero: int = 0, axis: int = 1
) -> Grads:
    yield x, g.reshape_as(x)


@vjp("Squeeze")
def squeeze(s: Site, g: Expr, x: Expr, axes: Expr | None = None) -> Grads:
    yield x, g.unsqueeze(axes.ints) if axes is not None and axes.ints else g.reshape_as(x)


@vjp("Unsqueeze")
def unsqueeze(s: Site, g: Expr, x: Expr, axes: Expr) -> Grads:
    yield x, g.squeeze(axes.ints) if axes.ints else g.reshape_as(x)


@vjp("Transpose")
def transpose(s: Site, g: Expr, x: Expr, *, perm: Sequence[int] | None = None) -> Grads:
    yield x, s.op.Transpose(g) if perm is None else g.transpose(map(perm.index, range(len(perm))))


@vjp("Expand")
def expand(s: Site, g: Expr, x: Expr, shape: Expr) -> Grads:
    like = x
    if x.facts.rank_varies:
        # Such a seed is declared a scalar. Expanding it by no axes keeps onnxruntime from folding its Shape.
        like = s.op.Expand(x, s.op.NonZero(shape < 0).reshape([-1]))
    yield x, g.sum_to(like)


@vjp("Tile")
def tile(s: Site, g: Expr, x: Expr, repeats: Expr) -> Grads:
    if x.facts.shape is None:
        yield x, scatter_traced(x, g, lambda numbers: s.op.Tile(numbers, repeats))
        return
    shape: list[Dim] = []
    copies = []
    for axis, size in enumerate(x.shape):
        if (count := entry(repeats, axis)) != 1:
            copies.append(len(shape))
            shape.append(count)
        shape.append(size)
    yield x, g.reshape(shape).sum(copies)


@vjp("DepthToSpace")
def depth_to_space(s: Site, g: Expr, x: Expr, *, blocksize: int, mode: str = "DCR") -> Grads:
    # SpaceToDepth has no CRD mode before opset 28.
    batch, _, height, width = x.shape
    blocks = g.reshape([batch, g.shape[1], height, blocksize, width, blocksize])
    yield x, blocks.transpose([0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]).reshape_as(x)


@vjp("SpaceToDepth")
def space_to_depth(s: Site, g: Expr, x: Expr, *, blocksize: int, mode: str = "DCR") -> Grads:
    yield x, s.op.DepthToSpace(g, blocksize=blocksize, mode=mode)


@vjp("Trilu", selects=True)
def trilu(s: Site, g: Expr, x: Expr, k: Expr | None = None, *, upper: int = 1) -> Grads:
    yield x, s.op.Trilu(g, k, upper=upper)


@vjp("ReverseSequence")
def reverse_sequence(
    s: Site, g: Expr, x: Expr, lengths: Expr, *, batch_axis: int = 1, time_axis: int = 0
) -> Grads:
    yield x, s.op.ReverseSequence(g, lengths, batch_axis=batch_axis, time_axis=time_axis)
