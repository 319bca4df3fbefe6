"""Resize.

It is linear, and acts on one axis at a time. An axis's weights come from resizing a probe with the node's own
attributes, so the runtime supplies every convention and every rounding decision.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Dim, Expr, prod
from onnx_autodiff.compiler.errors import Unsupported

# Up to this many weights, a product with an axis's whole matrix beats one with its band.
_MOST_DENSE_WEIGHTS = 2**17
# How many inputs on each side of a position the filter reads.
_SUPPORT = {"linear": 1, "cubic": 2}
# The coordinate and rounding modes under which a whole scale repeats each entry.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (coordinates, rounding)
    for coordinates in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


@dataclass(frozen=True)
class Probe:
    """A Resize of [1, rows, height, length] that treats its last axis as the node treats one of its own."""

    height: Dim
    operands: tuple[Expr | None, Expr | None, Expr | None]
    attributes: dict[str, Any]

    def __call__(self, rows: Expr, resized: Dim) -> Expr:
        count, length = rows.shape
        image = rows.cast(FLOAT).unsqueeze([0, 2]).expand([1, count, self.height, length])
        return rows.op.Resize(image, *self.operands, **self.attributes).take(0, 2).reshape([count, resized])

    def rounding_down(self) -> Probe:
        changes = {"mode": "nearest", "nearest_mode": "floor", "antialias": None, "exclude_outside": None}
        return replace(self, attributes=self.attributes | changes)


@dataclass(frozen=True)
class Geometry:
    """The operands of a Resize. Each has an entry for each of `axes`, and `roi` has two."""

    x: Expr
    y: Expr
    axes: list[int]
    roi: Expr | None
    scales: Expr | None
    sizes: Expr | None
    policy: str

    def known_scale(self, position: int) -> float | None:
        if self.scales is not None:
            return None if self.scales.constant is None else float(self.scales.constant[position])
        if self.sizes is None or self.policy != "stretch":
            return None
        before, after = self.x.shape[self.axes[position]], self.y.shape[self.axes[position]]
        if before == after:
            return 1.0
        return after / before if isinstance(before, int) and isinstance(after, int) and before else None

    @property
    def maybe_channels_last(self) -> bool:
        return self.x.rank == 4 and 1 in self.axes and self.known_scale(self.axes.index(1)) != 1

    def probe(self, position: int, rows: Dim, attributes: dict[str, Any]) -> Probe:
        op, roi = self.x.op, None
        if self.roi is not None:
            ends = self.roi.take([position, position + len(self.axes)]).cast(FLOAT).unsqueeze(1)
            uncropped = op.constant([[0, 0, 0], [1, 1, 1]], FLOAT)
            roi = op.concat([uncropped, ends], 1).reshape([8])
        if self.sizes is not None and self.policy != "stretch":
            return self._proportional_probe(self.sizes, position, roi, attributes)
        # onnxruntime copies a tensor whose shape stays the same, whatever the scales. So the probe's
        # height changes exactly when the node changes any size.
        # Not by Abs of the difference: OpenVINO drops an Abs of sizes, which it takes for positive.
        changed = (~self.x.shape_tensor.equals(self.y.shape_tensor)).cast(INT64).sum()
        taller = op.minimum(changed, 1) + 1
        if self.scales is None:
            sizes = op.pack([1, rows, taller, self.y.shape[self.axes[position]]])
            return Probe(1, (roi, None, sizes), attributes)
        scales = op.concat([op.pack([1, 1, taller]).cast(FLOAT), self.scales.take([position])])
        return Probe(1, (roi, scales, None), attributes)

    def _proportional_probe(
        self, sizes: Expr, position: int, roi: Expr | None, attributes: dict[str, Any]
    ) -> Probe:
        """Return a probe whose height stands for the axis that decides the common scale."""
        op, lengths = self.x.op, self.x.shape_tensor.take(self.axes)
        choose = op.ArgMin if self.policy == "not_larger" else op.ArgMax
        deciding = choose(sizes.cast(FLOAT) / lengths.cast(FLOAT), keepdims=0)
        return Probe(
            lengths.take(deciding),
            (None if roi is None else roi.take([2, 3, 6, 7]), None, sizes.take([deciding, position])),
            attributes | {"axes": [2, 3], "keep_aspect_ratio_policy": self.policy},
        )


@vjp("Resize", reduces=True)
def resize(
    s: Site,
    g: Expr,
    x: Expr,
    roi: Expr | None = None,
    scales: Expr | None = None,
    sizes: Expr | None = None,
    *,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
    **attributes: Any,
) -> Grads:
    # `attributes` all go to the probes. An extrapolated output is a constant, and the probes make it 0.
    mode = attributes.get("mode", "nearest")
    coordinates = attributes.get("coordinate_transformation_mode", "half_pixel")
    rounding = attributes.get("nearest_mode", "round_prefer_floor")
    roi = roi if coordinates == "tf_crop_and_resize" else None
    scales, sizes = (scales, None) if sizes is None or sizes.facts.shape == (0,) else (None, sizes)
    s.treat_as_constant(roi, "its region of interest counts as a constant")
    s.treat_as_constant(scales, "its scales count as constants")
    if not s.needs(x):
        return
    listed = [axis % x.rank for axis in axes or range(x.rank)]
    geometry = Geometry(x, g, listed, roi, scales, sizes, keep_aspect_ratio_policy)
    _refuse_runtime_faults(
        geometry, axes or [], wide_filter=mode == "cubic" or bool(attributes.get("antialias"))
    )
    if mode == "cubic" and geometry.maybe_channels_last:
        geometry, attributes = _as_antialiasing_kernel(geometry, attributes)
    for position, axis in enumerate(listed):
        scale = geometry.known_scale(position)
        if scale == 1:
            continue
        if scale and scale.is_integer() and mode == "nearest" and (coordinates, rounding) in _REPEATING:
            g = _sum_repeats(g, axis, x.shape[axis], int(scale))
        else:
            g = _transposed(g, geometry, position, attributes)
    yield x, g.shaped_as(x)


def _refuse_runtime_faults(geometry: Geometry, given_axes: list[int], wide_filter: bool) -> None:
    """Refuse where onnxruntime's forward pass is wrong: no gradient agrees with both it and the standard."""
    if geometry.sizes is not None and geometry.policy != "stretch" and any(axis < 0 for axis in given_axes):
        raise Unsupported(
            "onnxruntime departs from the standard when keep_aspect_ratio_policy meets a negative axis; "
            "count its axes from the front"
        )
    if geometry.maybe_channels_last and wide_filter and geometry.roi is not None:
        raise Unsupported(
            "onnxruntime extrapolates in the wrong places when a cubic or antialiased crop resizes axis 1; "
            "put the channels first, and set axes=[2, 3]"
        )


def _as_antialiasing_kernel(
    geometry: Geometry, attributes: dict[str, Any]
) -> tuple[Geometry, dict[str, Any]]:
    # onnxruntime gives channels-last cubic scaling to the kernel that copies each axis whose size stays.
    x, axes, scales = geometry.x, geometry.axes, geometry.scales
    if scales is None:
        return geometry, attributes if geometry.policy == "stretch" else attributes | {"antialias": 1}
    stays = x.shape_tensor.equals(geometry.y.shape_tensor).take(axes)
    copied = stays & ~scales.take(axes.index(1)).equals(1)
    return replace(geometry, scales=x.op.where(copied, 1, scales)), attributes


def _sum_repeats(g: Expr, axis: int, length: Dim, repeats: int) -> Expr:
    before, after = g.shape[:axis], g.shape[axis + 1 :]
    # A trailing axis of size 1 would make onnxruntime's sum many times slower.
    runs = g.reshape([prod([*before, length]), repeats, *([prod(after)] if prod(after) != 1 else [])])
    return runs.sum(1).reshape([*before, length, *after])


def _transposed(g: Expr, geometry: Geometry, position: int, attributes: dict[str, Any]) -> Expr:
    """Return `g` times the transpose of one axis's matrix."""
    op, axis = g.op, geometry.axes[position]
    length, resized = geometry.x.shape[axis], g.shape[axis]
    before, after = g.shape[:axis], g.shape[axis + 1 :]
    if isinstance(length, int) and isinstance(resized, int) and 0 < length * resized <= _MOST_DENSE_WEIGHTS:
        identity = _combs(op.arange(length), length)
        matrix = geometry.probe(position, length, attributes)(identity, resized).cast(g.dtype)
        if not after:
            return g @ matrix.mT
        product = matrix @ g.reshape([prod(before), resized, prod(after)])
        return product.reshape([*before, length, *after])
    readers, band = _band(*_taps(geometry, position, attributes), length)
    rows = g.move_axis(axis, 0).reshape([resized, prod([*before, *after])])
    product = band.cast(g.dtype).unsqueeze(1) @ rows.take(readers)
    return product.reshape([length, *before, *after]).move_axis(0, axis)


def _combs(positions: Expr, period: Dim) -> Expr:
    """Return a mask whose row `r` marks the positions that leave the remainder `r`."""
    return (positions % period).equals(positions.op.arange(period).unsqueeze(1))


def _taps(geometry: Geometry, position: int, attributes: dict[str, Any]) -> tuple[Expr, Expr]:
    """Return the inputs that each output reads, and their weights, both as [taps, outputs].

    An output reads at most one tooth of a comb that is as coarse as the filter is wide.
    """
    op, axis = geometry.x.op, geometry.axes[position]
    length, resized = geometry.x.shape[axis], geometry.y.shape[axis]
    positions = op.arange(length)
    locate = geometry.probe(position, 1, attributes)
    if attributes.get("mode", "nearest") == "nearest":
        weights = locate(_combs(positions, 1), resized)
        return locate(positions.unsqueeze(0), resized).cast(INT64), weights
    reach: Dim = _SUPPORT[attributes["mode"]]
    if attributes.get("antialias"):
        # The filter widens by the inverse of the scale, which is at least (resized - 1/2) / length.
        reach = reach * (2 * length // op.maximum(2 * resized - 1, 1) + 1) + 1
    period = 2 * reach
    weights = geometry.probe(position, period, attributes)(_combs(positions, period), resized)
    first = locate.rounding_down()(positions.unsqueeze(0), resized).cast(INT64) - (reach - 1)
    return first + (op.arange(period).unsqueeze(1) - first) % period, weights


def _band(taps: Expr, weights: Expr, length: Dim) -> tuple[Expr, Expr]:
    """Return the consecutive outputs that read each input, and their weights, both as [inputs, width]."""
    op, (count, resized) = taps.op, weights.shape
    outputs = op.arange(resized).expand([count, resized]).reshape([count * resized])
    taps, weights = taps.reshape([count * resized]), weights.reshape([count * resized])
    # Unused taps go to a spare row. Dropping them would take a Compress, whose rank OpenVINO loses.
    used = op.Abs(weights) > 0
    taps, last = op.where(used, taps, op.tensor(length)), op.tensor(resized - 1)
    first = op.ScatterElements(last.expand([length + 1]), taps, outputs, reduction="min")
    slots = op.where(used, outputs - first.take(taps), 0)
    width = op.concat([slots + used.cast(INT64), op.pack([0])]).reduce("ReduceMax")
    zeros = op.full([length * width + 1], 0, FLOAT)
    band = op.ScatterElements(zeros, taps * width + slots, weights, reduction="add")
    readers = op.Min(first.slice(0, 0, length).unsqueeze(1) + op.arange(width), last)
    return readers, band.slice(0, 0, length * width).reshape([length, width])
