"""Shapes of convolutions, pools, Resize and the Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.shapes import sizes
from onnx_autodiff.compiler.shapes.facts import Facts
from onnx_autodiff.compiler.shapes.operators import Inferred, as_dimension, numbers, shape_rule
from onnx_autodiff.compiler.shapes.sizes import Size, Sizes, unknown


def _windows(
    shape: Sizes,
    kernel: Sequence[Size],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **_: Any,
) -> Sizes:
    result = []
    for i, (size, width) in enumerate(zip(shape[2:], kernel, strict=True)):
        stride = strides[i] if strides else 1
        reach = (width - 1) * (dilations[i] if dilations else 1) + 1
        before, after = (pads[i], pads[i + len(kernel)]) if pads and auto_pad == "NOTSET" else (0, 0)
        # Rounding up lets a window overhang, but never start in the padding.
        overhang = sizes.minimum(after + stride - 1, reach - 1) if ceil_mode else after
        room = size - 1 if auto_pad.startswith("SAME") else before + size + overhang - reach
        result.append(as_dimension(sizes.floor_divide(room, stride) + 1))
    return tuple(result)


@shape_rule("Conv")
def conv(x: Facts, w: Facts, bias: Facts | None = None, **attributes: Any) -> Inferred:
    if w.shape is None:
        return None
    shape = x.shape or tuple(unknown() for _ in w.shape)
    return (shape[0], w.shape[0], *_windows(shape, w.shape[2:], **attributes))


@shape_rule("ConvTranspose")
def conv_transpose(
    x: Facts,
    w: Facts,
    bias: Facts | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_shape: Sequence[int] = (),
    **lists: Sequence[int],
) -> Inferred:
    if w.shape is None:
        return None
    shape, rank = x.shape or tuple(unknown() for _ in w.shape), len(w.shape) - 2
    strides, dilations = (lists.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, extras = lists.get("pads", [0] * 2 * rank), lists.get("output_padding", [0] * rank)
    spatial: list[Size] = []
    for i, (size, width) in enumerate(zip(shape[2:], w.shape[2:], strict=True)):
        last = (width - 1) * dilations[i] + 1 + extras[i]
        last = (
            sizes.minimum(last, strides[i])
            if auto_pad.startswith("SAME")
            else last - pads[i] - pads[i + rank]
        )
        spatial.append(as_dimension((size - 1) * strides[i] + last))
    return (shape[0], w.shape[1] * group, *(output_shape[-rank:] or spatial))


@shape_rule("AveragePool LpPool MaxPool")
def pool(x: Facts, *, kernel_shape: Sequence[int], **attributes: Any) -> Inferred:
    if x.shape is None:
        return None
    auto_pad, spatial = attributes.get("auto_pad", ""), _windows(x.shape, kernel_shape, **attributes)
    if auto_pad.startswith("SAME") and set(attributes.get("dilations", [1])) != {1}:
        spatial = tuple(_dilated_count(n, i, kernel_shape, **attributes) for i, n in enumerate(x.shape[2:]))
    # A window that is a little larger than the image still counts, since onnx rounds towards zero.
    spatial = tuple(unknown() if size == 0 else size for size in spatial)
    return [Facts(dtype, (*x.shape[:2], *spatial)) for dtype in (x.dtype, ir.DataType.INT64)]


def same_pool_padding(size: int, width: int, stride: int, auto_pad: str) -> tuple[int, int]:
    """Return the SAME padding of an onnxruntime pool: without the dilation, and perhaps negative."""
    total = width - 1 - (size - 1) % stride
    before = int((total + (auto_pad == "SAME_LOWER")) / 2)
    return before, total - before


def _dilated_count(size: Size, axis: int, kernel: Sequence[int], *, auto_pad: str, **layout: Any) -> Size:
    if not isinstance(size, int):
        return sizes.derived(f"pool {kernel} {auto_pad} {sorted(layout.items())}", size, axis)
    stride = layout.get("strides", [1] * len(kernel))[axis]
    pads = same_pool_padding(size, kernel[axis], stride, auto_pad)
    layout |= {"strides": [stride], "dilations": [layout["dilations"][axis]], "pads": pads}
    return _windows((1, 1, size), [kernel[axis]], **layout)[0]


@shape_rule("Resize")
def resize(
    x: Facts,
    roi: Facts | None = None,
    scales: Facts | None = None,
    wanted: Facts | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> Inferred:
    if x.shape is None:
        return None
    shape, listed = list(x.shape), axes or range(len(x.shape))
    resized: Sequence[Size] = [unknown() for _ in listed]
    if wanted is not None and wanted.entries:
        if keep_aspect_ratio_policy != "stretch":
            return None
        resized = [as_dimension(size) for size in wanted.entries]
    elif scales is not None and scales.constant is not None and scales.constant.size:
        resized = [_scaled(shape[axis], scale) for axis, scale in zip(listed, scales.constant, strict=False)]
    for axis, size in zip(listed, resized, strict=False):
        shape[axis] = size
    return tuple(shape)


def _scaled(size: Size, scale: np.float32) -> Size:
    # onnx multiplies in float64 and onnxruntime in float32, so they differ on 10 * 0.7.
    if isinstance(size, int) and int(size * float(scale)) == int(np.float32(size) * scale):
        return int(size * float(scale))
    return size * int(scale) if scale.is_integer() else sizes.derived(f"scaled by {scale}", size)


@shape_rule("DFT")
def fourier(
    x: Facts, length: Facts | None = None, axis: Facts | None = None, /, **attributes: int
) -> Inferred:
    # onnx ignores a length that arrives at run time, and claims that the axis keeps its size.
    if length is None or length.constant is not None or x.shape is None:
        return None
    # The default axis depends on the opset.
    stated = [attributes["axis"]] if "axis" in attributes else [1, -2]
    axes = stated if axis is None else numbers(axis) or range(len(x.shape))
    resized = {index % len(x.shape) for index in axes}
    parts = 1 if attributes.get("onesided") and attributes.get("inverse") else 2
    return (*(unknown() if i in resized else size for i, size in enumerate(x.shape[:-1])), parts)
