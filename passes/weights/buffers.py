"""Finds the fixed tables and folded numbers that an exporter stores just as it stores weights."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.weights import roles as role
from onnx_autodiff.passes.weights import tables
from onnx_autodiff.passes.weights.evidence import Evidence
from onnx_autodiff.passes.weights.scalars import is_written_down

FORMULA = "a scalar of a formula"
_BINS = "a bin counter"
_FOURIER = "a Fourier basis"
_FILTERS = "a bank of fixed filters"
_STENCIL = "a hand-made filter"
_MEL = "a mel filter bank"
_WINDOW = "a window function"
_GRID = "a grid or anchors"

_GRID_NAME = re.compile(r"(^|[._/])(anchors?|anchor_points|grids?|priors?|strides?)([._]?(\d+|[xy]))?$")
_SCALE_NAME = re.compile(r"scale|alpha|gate|temperature|slope")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "Clip")


def table_kind(x: Evidence) -> str | None:
    """Return the kind of fixed table that its values and uses suggest."""
    if x.tensor.size < 3:
        return None
    if not x.in_a_layer and _GRID_NAME.search(x.name):
        return _GRID
    return x.examine(lambda values: _kind_of(x, values))


def _kind_of(x: Evidence, values: Array) -> str | None:
    if _weighs_probabilities(x) and any(
        f(values) for f in (tables.is_ramp, tables.is_monotonic, tables.is_mesh)
    ):
        return _BINS
    if tables.is_sinusoids(values):
        return _FOURIER if role.KERNEL in x.roles else role.ROTARY
    if tables.is_filter_bank(values):
        return _MEL
    convolves = any(is_op(node, "Conv", "ConvTranspose") and index == 1 for node, index in x.uses)
    if convolves and tables.is_designed_filters(values):
        return _FILTERS
    if convolves and tables.is_stencil(values):
        return _STENCIL
    if tables.is_mesh(values):
        return _GRID
    if x.in_a_layer and (x.is_vector or role.KERNEL in x.roles):
        return None
    if tables.is_window(values):
        return _WINDOW
    counts = values.size >= 8 and tables.is_ramp(values) and values.max() > 0
    return _GRID if counts or tables.is_anchors(values) else None


def _weighs_probabilities(x: Evidence) -> bool:
    products = (node for node, index in x.uses if index < 2 and is_op(node, "Mul", *role.LINEAR))
    return any(is_op(role.origin_of(value), "Softmax") for node in products for value in node.inputs)


def is_surely_fixed(x: Evidence, kind: str) -> bool:
    """Return whether nothing says that the table is only where a parameter starts."""
    if kind in (_BINS, _STENCIL):  # A stencil is also a common start for a learned filter.
        return kind == _BINS
    # Frozen layers hold such kernels under the name of a weight.
    if kind in (_FOURIER, _FILTERS, _MEL):
        return not x.is_tagged_parameter
    is_known = kind != _GRID or not x.is_module_attribute or _GRID_NAME.search(x.name) is not None
    return is_known and not x.is_called_parameter


def is_folded_number(x: Evidence) -> bool:
    """Return whether it is one handwritten number that only arithmetic reads, such as the 3 of HardSwish."""
    if x.tensor.size != 1 or x.is_called_parameter or not x.uses:
        return False
    if not all(is_op(node, *_ARITHMETIC) and not _biases_one_output(node, i) for node, i in x.uses):
        return False
    number = float(x.values().item())
    if not is_written_down(number, half=x.tensor.dtype.bitwidth == 16):
        return False
    is_fresh = number == 0 or (number == 1 and all(is_op(node, "Mul") for node, _ in x.uses))
    if x.is_anonymous:
        return not (is_fresh and role.NORM in x.roles)
    return not (is_fresh or x.is_module_attribute or _SCALE_NAME.search(x.name))


def _biases_one_output(node: ir.Node, index: int) -> bool:
    """Return whether `node` adds a bias to a layer that has none, and that may have a single output."""
    layer = role.origin_of(node.inputs[1 - index]) if is_op(node, "Add") else None
    if layer is None or not is_op(layer, *role.LINEAR) or any(layer.inputs[2:]):
        return False
    kernel = layer.inputs[1]
    if kernel is None or kernel.const_value is None:
        return True
    shape = kernel.const_value.shape.numpy()
    return shape[0] == 1 if is_op(layer, "Conv") else len(shape) < 2 or 1 in shape[:2]
