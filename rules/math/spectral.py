"""Fourier transforms. The transpose of each is the opposite transform, up to a scale."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Grads, decomposition, no_derivative, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.tensor.index import zero_pad
from onnx_autodiff.rules.tensor.slicing import entry

_AXIS_IS_INPUT = 20

no_derivative("MelWeightMatrix", reason="its edge frequencies are rounded to whole bins")


@vjp("DFT", reduces=True)
def dft(
    s: Site,
    g: Expr,
    x: Expr,
    dft_length: Expr | None = None,
    given_axis: Expr | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Grads:
    along: Dim = axis if s.op.opset < _AXIS_IS_INPUT else -2 if given_axis is None else _number(given_axis)
    along = along % x.rank
    size = _size(x, along)
    if inverse and onesided:
        yield x, _real_inverse_gradient(g, x, along)
        return
    if inverse:
        length = _size(g, along)
        back = _transform(g, along) / s.op.tensor(length, g.dtype)
    else:
        length = size if dft_length is None else _number(dft_length)
        back = _transform(_resized(g, along, length), along, inverse=1) * s.op.tensor(length, g.dtype)
    # A real signal has no imaginary part to take a gradient.
    yield x, _resized(_resized(back, x.rank - 1, x.shape[-1]), along, size)


def _number(x: Expr) -> Dim:
    return entry(x.reshape([1]), 0)


def _size(x: Expr, axis: Dim) -> Dim:
    return x.shape[axis] if isinstance(axis, int) else x.shape_tensor.take(axis)


def _transform(x: Expr, axis: Dim, **attributes: int) -> Expr:
    if x.op.opset < _AXIS_IS_INPUT:
        return x.op.DFT(x, axis=axis, **attributes)
    return x.op.DFT(x, None, axis, **attributes)


def _resized(x: Expr, axis: Dim, size: Dim) -> Expr:
    """Return `x` cut off or padded with zeros at the end of an axis."""
    extra = size - _size(x, axis)
    return zero_pad(x, {axis: (0, extra)}) if isinstance(axis, int) else x.op.Pad(x, [0, extra], None, [axis])


def _real_inverse_gradient(g: Expr, x: Expr, axis: Dim) -> Expr:
    # Given too few or too many bins, onnxruntime mirrors other ones than the standard does.
    op, length, given = g.op, _size(g, axis), _size(x, axis)
    bins = length // 2 + 1
    if isinstance(bins, int) and isinstance(given, int) and bins != given:
        raise Unsupported(
            f"runtimes disagree on {given} bins for {length} samples; slice or pad them to {bins}"
        )
    # A bin with a mirror image counts twice.
    counts = 1 + ((op.arange(bins) * 2) % length > 0).cast(g.dtype)
    # With dynamic sizes, this Reshape is what fails on a wrong number of bins.
    shape = 1 + op.arange(x.rank).equals(axis).cast(INT64) * (given - 1)
    return _transform(g, axis, onesided=1) * (counts / op.tensor(length, g.dtype)).reshape(shape)


@decomposition("STFT")
def stft(
    op: Builder,
    node: ir.Node,
    signal: Expr,
    frame_step: Expr,
    window: Expr | None = None,
    frame_length: Expr | None = None,
    *,
    onesided: int = 1,
) -> Expr:
    # PyTorch exports a real signal without its last axis, and onnxruntime takes that.
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal
    if window is not None and window.rank != 1:
        raise Unsupported(f"its window has rank {window.rank}, and should be a vector")
    step, total = _number(frame_step), signal.shape[1]
    length = (
        window.shape[0] if window is not None else total if frame_length is None else _number(frame_length)
    )
    starts = op.arange((total - length) // step + 1) * step
    frames = signal.take(starts.unsqueeze(1) + op.arange(length), 1)
    spectrum = _transform(frames if window is None else frames * window.unsqueeze(1), 2)
    # DFT's own `onesided` is for real signals only.
    return spectrum.slice(2, 0, length // 2 + 1) if onesided else spectrum
