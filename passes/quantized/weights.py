"""Finds a model's integer weights with their scales, and converts between them and real numbers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op, operator_name
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.base.storage import set_values, values_of
from onnx_autodiff.passes.weights.layers import rescaling_of

# For each operand that may be a weight: the positions of it, its scale and its zero point, and its axis.
_OPERANDS = {
    "QLinearMatMul": [(3, 4, 5, -1), (0, 1, 2, -2)],
    "QLinearConv": [(3, 4, 5, 0)],
    "com.microsoft::QGemm": [(3, 4, 5, 1)],
    "com.microsoft::DynamicQuantizeMatMul": [(1, 2, 3, -1)],
    "com.microsoft::MatMulIntegerToFloat": [(1, 3, 5, -1)],
    "com.microsoft::QAttention": [(1, 4, 7, -1)],
    **{f"com.microsoft::QLinear{x}": [(0, 1, 2, 0), (3, 4, 5, 0)] for x in ("Add", "Mul")},
}
_BIASES = {"QLinearConv": 8, "com.microsoft::QGemm": 6}
# A group's scale never falls below this part of what it was, or a bias in its units would overflow.
_LEAST_SCALE = 0.01


class Range(NamedTuple):
    """A group's refitted scale is `sign * max(largest * up, smallest * down, least)`."""

    sign: Array
    up: Array
    down: Array
    least: Array


@dataclass(frozen=True)
class IntegerWeight:
    """`(codes - zero) * scale`, with one scale for each group of entries."""

    codes: ir.Value
    # The real numbers' shape with each block on an axis of its own, and the axes that a group spans.
    grouped: tuple[int, ...]
    axes: tuple[int, ...]
    # None for a bias that has only its `factors`.
    scale: ir.Value | None
    zero_point: ir.Value | None = None
    # For a bias: the scales of its layer's operand and weight, whose product is its own.
    factors: tuple[ir.Value, ...] = ()
    # The MatMulNBits that reads it, if it is packed.
    packed: ir.Node | None = None
    # False where other tensors share its scale.
    is_refitted: bool = True

    @property
    def bits(self) -> int:
        assert self.codes.dtype is not None
        return self.packed.attributes.get_int("bits", 4) if self.packed else self.codes.dtype.bitwidth

    @cached_property
    def limits(self) -> tuple[int, int]:
        assert self.codes.dtype is not None
        return (
            (0, 2**self.bits - 1) if self.packed else (int(self.codes.dtype.min), int(self.codes.dtype.max))
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the real numbers. Packed rows include their padding."""
        return (self.grouped[0], self.grouped[1] * self.grouped[2]) if self.packed else _shape(self.codes)

    @property
    def group_shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.grouped))

    @cached_property
    def zeros(self) -> Array:
        if self.zero_point is None:
            return np.array(2 ** (self.bits - 1) if self.packed else 0, np.float32)
        stored = values_of(self.zero_point)
        if self.packed and stored.dtype == np.uint8:
            stored = _unpacked(stored.reshape(self.grouped[0], -1), self.bits)[:, : self.grouped[1]]
        return self._by_group(stored)

    def scales(self) -> Array:
        """Return those that the model has now."""
        if self.scale is not None:
            return self._by_group(values_of(self.scale))
        first, second = map(values_of, self.factors)
        return self._by_group(first.ravel() * second.ravel())

    def dequantized(self) -> Array:
        stored = values_of(self.codes)
        codes = _unpacked(stored.reshape(len(stored), -1), self.bits) if self.packed else stored
        return np.reshape(
            (codes.reshape(self.grouped).astype(np.float32) - self.zeros) * self.scales(), self.shape
        )

    def range(self) -> Range:
        """Return the rule that gives today's scales for today's values, with the headroom that they have."""
        scales, (low, high) = self.scales(), self.limits
        sign = np.where(scales < 0, np.float32(-1), np.float32(1))
        above, below = (np.broadcast_to(x, scales.shape) for x in (high - self.zeros, self.zeros - low))
        up, down = (
            np.divide(1, room, out=np.zeros_like(scales), where=room > 0)
            for room in (np.where(sign > 0, above, below), np.where(sign > 0, below, above))
        )
        needed = _needed(self.dequantized().reshape(self.grouped), self.axes, up, -down)
        headroom = np.divide(abs(scales), needed, out=np.ones_like(scales), where=needed > 0)
        usual = abs(scales)[needed > 0].max() if needed.any() else abs(scales).max() or 1
        least = _LEAST_SCALE * np.where(needed > 0, abs(scales), usual)
        return Range(sign, up * headroom, -down * headroom, least.astype(np.float32))

    def store(self, values: Array) -> None:
        """Round `values` into the model. A bias must come after its layer's scales."""
        real = np.asarray(values, np.float32).reshape(self.grouped)
        if self.scale is not None and self.factors:
            set_values(self.scale, replace(self, scale=None).scales().reshape(_shape(self.scale)))
        elif self.scale is not None and self.is_refitted:
            sign, up, down, least = self.range()
            refitted = sign * np.maximum(_needed(real, self.axes, up, down), least)
            set_values(self.scale, refitted.reshape(_shape(self.scale)))
        codes = np.clip(np.rint((real / self.scales() + self.zeros).astype(np.float64)), *self.limits)
        stored = _packed(codes.astype(np.uint8), self.bits) if self.packed else codes.astype(np.int64)
        set_values(self.codes, stored.reshape(_shape(self.codes)))

    def _by_group(self, stored: Array) -> Array:
        return stored.astype(np.float32).reshape(
            self.group_shape if stored.size > 1 else [1] * len(self.grouped)
        )


def integer_weights(model: ir.Model) -> dict[ir.Value, IntegerWeight | None]:
    """Return each integer initializer that a quantized operator reads, biases last.

    It has None where its layout is not known, or not the same for all that read it.
    """
    found: dict[ir.Value, IntegerWeight | None] = {}
    for codes in model.graph.initializers.values():
        may_be_bias = codes.dtype == ir.DataType.INT32 and _shape(codes) == (1,)
        if may_be_bias or (codes.dtype and codes.dtype.is_integer() and np.prod(_shape(codes)) > 1):
            readers = list(_readers(codes))
            readings = [_reading(codes, node, index, is_moved) for node, index, is_moved in readers]
            if any(readings) or any(_holds_weights(codes, node) for node, _, _ in readers):
                alike = (
                    len({x and (x.grouped, x.axes, x.scale, x.zero_point, x.factors) for x in readings}) == 1
                )
                found[codes] = _with_sharing(readings[0], [x for x, _, _ in readers]) if alike else None
    zero_points = {x.zero_point for x in found.values() if x}
    listed = sorted(found.items(), key=lambda item: bool(item[1] and item[1].factors))
    return {codes: weight for codes, weight in listed if codes not in zero_points}


def _readers(value: ir.Value, is_moved: bool = False) -> Iterator[tuple[ir.Node, int, bool]]:
    """Yield each reader with its input, and whether the entries were rearranged on the way."""
    for node, index in value.uses():
        if index == 0 and is_op(node, "Gather", "Identity", "Reshape", "Transpose"):
            yield from _readers(node.outputs[0], is_moved or node.op_type != "Identity")
        else:
            yield node, index, is_moved


def _holds_weights(codes: ir.Value, node: ir.Node) -> bool:
    is_narrow = codes.dtype is not None and codes.dtype.bitwidth <= 8
    return is_narrow and len(_shape(codes)) > 1 and node.domain == "com.microsoft"


def _reading(codes: ir.Value, node: ir.Node, index: int, is_moved: bool) -> IntegerWeight | None:
    name, inputs, shape = operator_name(node), dict(enumerate(node.inputs)), _shape(codes)
    setting = node.attributes.get_int
    if name == "com.microsoft::MatMulNBits" and index == 1:
        if (
            is_moved
            or inputs.get(4) is not None
            or setting("weight_prepacked", 0) != 0
            or not _are_stored(inputs[2], inputs.get(3))
        ):
            return None
        block = setting("block_size", 1)
        grouped: tuple[int, ...] = setting("N", 0), -(-setting("K", 0) // block), block
        return IntegerWeight(codes, grouped, (2,), inputs[2], inputs.get(3), packed=node)
    if _BIASES.get(name) == index and _are_stored(inputs[1], inputs[4]):
        return _bias(codes, None, inputs[1], inputs[4])
    scale, zero, axis, block = None, None, 0, 0
    if node.op_type == "DequantizeLinear" and index == 0:
        scale, zero, axis, block = inputs[1], inputs.get(2), setting("axis", 1), setting("block_size", 0)
    elif is_op(node, "MatMulInteger", "ConvInteger") and index == 1:
        scale, zero, axis = _scale_of_product(node), inputs.get(3), -1 if name == "MatMulInteger" else 0
    for position, scale_at, zero_at, usual in _OPERANDS.get(name, ()):
        if position == index:
            scale, zero, axis = inputs[scale_at], inputs.get(zero_at), usual - setting("transB", 0)
    if scale is None or not _are_stored(scale, zero):
        return None
    if codes.dtype == ir.DataType.INT32:
        return _dequantized_bias(codes, node, scale)
    size, axis = np.prod(_shape(scale)), axis % len(shape)
    if size == 1:
        return IntegerWeight(codes, shape, tuple(range(len(shape))), scale, zero)
    if is_moved or (shape[axis] % block if block else size != shape[axis]):
        return None
    if not block:
        return IntegerWeight(codes, shape, tuple(x for x in range(len(shape)) if x != axis), scale, zero)
    grouped = (*shape[:axis], shape[axis] // block, block, *shape[axis + 1 :])
    return IntegerWeight(codes, grouped, (axis + 1,), scale, zero)


def _scale_of_product(node: ir.Node) -> ir.Value | None:
    """The weight's part of the scale that a dynamically quantized product is multiplied by."""
    if (last := rescaling_of(node)) is None:
        return None
    products = [x.producer() for x in last.inputs if x is not None and is_op(x.producer(), "Mul")]
    stored = [
        x for product in products if product for x in product.inputs if x is not None and x.is_initializer()
    ]
    return stored[0] if len(stored) == 1 else None


def _dequantized_bias(codes: ir.Value, node: ir.Node, scale: ir.Value) -> IntegerWeight:
    """A runtime that fuses the layer takes for granted that the scale is the product of its operands'."""
    for layer in node.outputs[0].consumers():
        sources = [source_through(x).producer() for x in layer.inputs[:2] if x is not None]
        factors = [x.inputs[1] for x in sources if x is not None and x.op_type == "DequantizeLinear"]
        if len(factors) == 2 and _are_stored(*factors):
            bias = _bias(codes, scale, *factors)
            product, stored = replace(bias, scale=None).scales(), bias.scales()
            if product.shape == stored.shape and np.allclose(product, stored, rtol=1e-3, atol=0):
                return bias
    return replace(_bias(codes, scale), is_refitted=False)


def _bias(codes: ir.Value, scale: ir.Value | None, *factors: ir.Value | None) -> IntegerWeight:
    size = int(np.prod(_shape(codes)))
    return IntegerWeight(codes, (size,), (), scale, factors=tuple(filter(None, factors)))


def _with_sharing(weight: IntegerWeight | None, readers: list[ir.Node]) -> IntegerWeight | None:
    if weight is None or weight.scale is None:
        return weight
    own = sum(node in readers or is_op(node, "Mul") for node, _ in weight.scale.uses())
    is_shared = own != len(weight.scale.uses()) or own > len(readers)
    return replace(weight, is_refitted=False, factors=()) if is_shared else weight


def _are_stored(*values: ir.Value | None) -> bool:
    return all(x is None or x.is_initializer() for x in values)


def _shape(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())


def _needed(real: Array, axes: tuple[int, ...], up: Array, down: Array) -> Array:
    return np.asarray(np.maximum(real.max(axes, keepdims=True) * up, real.min(axes, keepdims=True) * down))


def _unpacked(rows: Array, bits: int) -> Array:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape((rows[..., None] >> shifts) & (2**bits - 1), (len(rows), -1))


def _packed(codes: Array, bits: int) -> Array:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(np.bitwise_or.reduce(codes.reshape(-1, len(shifts)) << shifts, axis=1))
