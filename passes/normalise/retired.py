"""The experimental operators that the standard dropped, in today's operators.

onnxruntime runs them at opsets below 10 only, and its kernels define what they compute.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import END
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.passes.normalise.upgrade_operators import Adapters, Edit


def _become(edit: Edit, op_type: str, *inputs: ir.Value | None) -> None:
    """Turn the node into the last step of its formula, once all its attributes are taken."""
    if edit.node.attributes:
        raise Unsupported(f"its attribute '{next(iter(edit.node.attributes))}' is unknown")
    edit.rewire(inputs, edit.node.outputs)
    edit.node.op_type = op_type


def _number(edit: Edit, attribute: str, default: float | None = None) -> ir.Value:
    number = edit.take(attribute, default)
    if number is None:
        raise Unsupported(f"it lacks its attribute '{attribute}'")
    return edit.scalar_like_input(number)


def _scale(edit: Edit) -> None:
    _become(edit, "Mul", edit.input(0), _number(edit, "scale", 1))


def _affine(edit: Edit) -> None:
    scaled = edit.before("Mul", edit.input(0), _number(edit, "alpha", 1))
    _become(edit, "Add", scaled, _number(edit, "beta", 0))


def _image_scaler(edit: Edit) -> None:
    scaled, bias = edit.before("Mul", edit.input(0), _number(edit, "scale", 1)), edit.take("bias") or [0]
    per_channel = edit.constant(np.reshape(bias, [-1, 1, 1]), np.float32)
    _become(edit, "Add", scaled, edit.before("CastLike", per_channel, scaled))


def _stretched(activation: str) -> Callable[[Edit], None]:
    """Return the adapter for `alpha * activation(beta * x)`."""

    def adapt(edit: Edit) -> None:
        inner = edit.before(activation, edit.before("Mul", edit.input(0), _number(edit, "beta")))
        _become(edit, "Mul", inner, _number(edit, "alpha"))

    return adapt


def _crop(edit: Edit) -> None:
    # `scale` is the height and width to keep, and overrides the far borders.
    border, size = edit.take("border", ()), edit.take("scale")
    if len(border) != 4 or (size and len(size) != 2):
        raise Unsupported("its attributes do not fit: 'border' takes four numbers, and 'scale' two")
    left, top, right, bottom = border
    ends = [top + size[0], left + size[1]] if size else [-bottom or END, -right or END]
    _become(edit, "Slice", edit.input(0), *map(edit.constant, ([top, left], ends, [2, 3])))


def _dynamic_slice(edit: Edit) -> None:
    _become(edit, "Slice", *edit.node.inputs)


def _mean_variance_normalization(edit: Edit) -> None:
    axes = [0, 1, 2, 3] if edit.take("across_channels", 0) else [0, 2, 3]
    if edit.take("normalize_variance", 1):
        _become(edit, "MeanVarianceNormalization", edit.input(0))
        edit.set(axes=axes)
    else:
        _become(edit, "Sub", edit.input(0), edit.before("ReduceMean", edit.input(0), edit.constant(axes)))


RETIRED: Adapters = {
    "Affine": (18, _affine),
    "Crop": (18, _crop),
    "DynamicSlice": (18, _dynamic_slice),
    "ImageScaler": (18, _image_scaler),
    "MeanVarianceNormalization": (9, _mean_variance_normalization),
    "ParametricSoftplus": (18, _stretched("Softplus")),
    "Scale": (18, _scale),
    "ScaledTanh": (18, _stretched("Tanh")),
}
