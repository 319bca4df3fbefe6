"""Activation functions. Each reads its output rather than its input where it can: the next layer saves it."""

from __future__ import annotations

import math

from onnx_autodiff.compiler.autodiff.registry import Grads, no_derivative, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.errors import Unsupported

GELU_CUBIC = 0.044715
GELU_SLOPE = math.sqrt(2 / math.pi)

no_derivative("Hardmax", reason="it is constant between its steps")


@vjp("Relu", elementwise=True, selects=True)
def relu(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, s.mask(g, s.y > 0)


@vjp("LeakyRelu", elementwise=True)
def leaky_relu(s: Site, g: Expr, x: Expr, *, alpha: float = 0.01) -> Grads:
    above = (s.y if alpha >= 0 else x) > 0
    yield x, g * (alpha + (1 - alpha) * above.cast(g.dtype))


@vjp("ThresholdedRelu", elementwise=True, selects=True)
def thresholded_relu(s: Site, g: Expr, x: Expr, *, alpha: float = 1.0) -> Grads:
    yield x, s.mask(g, x > alpha)


@vjp("Shrink", elementwise=True)
def shrink(s: Site, g: Expr, x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Grads:
    yield x, s.mask(g, s.op.Abs(x) > lambd)


def _exponential_slope(x: Expr, at_zero: float, width: float = 1.0) -> Expr:
    """Return 1 above 0, and `at_zero * exp(x / width)` elsewhere."""
    above = (x > 0).cast(x.dtype)
    return x.op.Exp(x.op.Min(x, 0) / width) * (at_zero + (1 - at_zero) * above)


@vjp("Elu", elementwise=True)
def elu(s: Site, g: Expr, x: Expr, *, alpha: float = 1.0) -> Grads:
    yield x, g * _exponential_slope(x, alpha)


@vjp("Selu", elementwise=True)
def selu(
    s: Site, g: Expr, x: Expr, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Grads:
    yield x, g * (gamma * _exponential_slope(x, alpha))


@vjp("Celu", elementwise=True)
def celu(s: Site, g: Expr, x: Expr, *, alpha: float = 1.0) -> Grads:
    yield x, g * s.op.Exp(s.op.Min(x, 0) / alpha)


@vjp("Sigmoid", elementwise=True)
def sigmoid(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * (s.y * (1 - s.y))


@vjp("HardSigmoid", elementwise=True)
def hard_sigmoid(s: Site, g: Expr, x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Grads:
    yield x, s.mask(g * alpha, (s.y > 0) & (s.y < 1))


@vjp("HardSwish", elementwise=True)
def hard_swish(s: Site, g: Expr, x: Expr) -> Grads:
    middle = s.mask(g, s.op.Abs(x) < 3) * (x / 3 + 0.5)
    yield x, middle + s.mask(g, x >= 3)


@vjp("Softplus", elementwise=True)
def softplus(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * s.op.Sigmoid(x)


@vjp("Softsign", elementwise=True)
def softsign(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g / (1 + s.op.Abs(x)) ** 2


@vjp("Mish", elementwise=True)
def mish(s: Site, g: Expr, x: Expr) -> Grads:
    gate = s.op.Tanh(s.op.Softplus(x))
    yield x, g * (gate + x * s.op.Sigmoid(x) * (1 - gate**2))


@vjp("Swish", elementwise=True)
def swish(s: Site, g: Expr, x: Expr, *, alpha: float = 1.0) -> Grads:
    gate = s.op.Sigmoid(alpha * x)
    yield x, g * (gate + alpha * s.y * (1 - gate))


@vjp("Gelu", elementwise=True)
def gelu(s: Site, g: Expr, x: Expr, *, approximate: str = "none") -> Grads:
    if approximate == "none":
        u = x * math.sqrt(0.5)
        # The density's constant factor rides in the exponent, which saves a pass over memory.
        bump = u * s.op.Exp(math.log(2 / math.sqrt(math.pi)) - u**2)
        yield x, 0.5 * g * (1 + s.op.Erf(u) + bump)
    elif approximate == "tanh":
        # (1 + tanh z) / 2 is sigmoid(2z).
        # The gate is flat long before the square overflows.
        square = s.op.Clip(x**2, None, 1000)
        gate = s.op.Sigmoid(x * (2 * GELU_SLOPE + 2 * GELU_SLOPE * GELU_CUBIC * square))
        yield x, g * (gate + s.y * (1 - gate) * (2 * GELU_SLOPE + 6 * GELU_SLOPE * GELU_CUBIC * square))
    else:
        raise Unsupported(f"approximate={approximate!r} is not in the standard")


@vjp("Softmax", reduces=True)
def softmax(s: Site, g: Expr, x: Expr, *, axis: int = -1) -> Grads:
    gy = (s.mask(g, s.y > 0) if s.unbounded else g) * s.y
    yield x, gy - s.y * gy.sum(axis, keepdims=True)


@vjp("LogSoftmax", reduces=True)
def log_softmax(s: Site, g: Expr, x: Expr, *, axis: int = -1) -> Grads:
    yield x, g - s.op.Exp(s.y) * g.sum(axis, keepdims=True)
