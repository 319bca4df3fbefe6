import math

import numpy as np
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose

from onnx_autodiff.runtime.check.derivatives.differences import Stencil
from onnx_autodiff.runtime.check.derivatives.jvp import TangentPropagator
from onnx_autodiff.runtime.check.tape.kernels import Library


def f32(*values):
    return np.array(values, np.float32)


def kernel(op_type, outputs=1, **attributes):
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 21}), ir_version=10)
    return Library(model).standard(op_type, outputs, **attributes)


def carried(node, operands, tangent, ties="split"):
    return TangentPropagator(ties)(node, operands, [tangent, *[None] * (len(operands) - 1)], Stencil())[0]


@pytest.mark.parametrize(("ties", "expected"), [("split", 15), ("all", 30), ("first", 10)])
def test_ties_follow_the_convention(ties, expected):
    assert carried(kernel("ReduceMax"), [f32(1, 1, 0)], f32(10, 20, 40), ties).tolist() == [expected]


def test_a_clip_passes_changes_at_its_bounds():
    operands = [f32(-1, 0, 1, 2), np.array(0, np.float32), np.array(1, np.float32)]
    assert carried(kernel("Clip"), operands, f32(1, 1, 1, 1)).tolist() == [0, 1, 1, 0]


def test_a_fully_masked_row_does_not_swallow_the_step():
    assert_allclose(carried(kernel("Softmax"), [f32(-3e38, -3e38)], f32(1, 0)), [0.25, -0.25], rtol=1e-6)


def test_an_operator_without_a_float64_kernel_is_measured_in_float32():
    expected = 2 / math.sqrt(math.pi) * np.exp(-f32(0, 1))
    assert_allclose(carried(kernel("Erf"), [f32(0, 1)], f32(1, 1)), expected, rtol=1e-3)


def test_a_piecewise_operator_is_measured_close_to_its_kink():
    x = f32(-1e-4, 1e-4, 1)
    assert_allclose(carried(kernel("Shrink", lambd=0.0), [x], f32(1, 1, 1)), 1, rtol=1e-6)
    assert_allclose(carried(kernel("LeakyRelu", alpha=0.5), [x], f32(1, 1, 1)), [0.5, 1, 1], rtol=1e-6)


def test_a_float64_kernel_that_rounds_inside_is_not_trusted():
    x, tangent = np.random.default_rng(0).standard_normal((2, 1, 2, 8), np.float32)
    node = kernel("GroupNormalization", num_groups=2, epsilon=0.0)
    y, centred = node([x, f32(1, 1), f32(0, 0)])[0], tangent - tangent.mean(-1, keepdims=True)
    expected = (centred - y * (y * centred).mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    assert_allclose(carried(node, [x, f32(1, 1), f32(0, 0)], tangent), expected, atol=1e-3)


def test_batch_normalization_leaves_its_statistics_alone():
    mean = f32(0)
    kernel("BatchNormalization", 3, training_mode=1)([f32([1], [3]), f32(1), f32(0), mean, f32(1)])
    assert mean == 0
