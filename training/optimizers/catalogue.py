"""One update of one weight, with PyTorch's arithmetic, keys and defaults.

Each node is a pass over memory, so scalars are multiplied together before they meet a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Expr

Optimizer = Callable[..., Expr]
OPTIMIZERS: dict[str, Optimizer] = {}
_SERIES_BELOW = 0.03


@dataclass(frozen=True)
class Step:
    """What an optimizer knows besides the weight and its gradient. Scalars are as wide as the target has."""

    lr: Expr
    # 1 in the first update.
    count: Expr
    dtype: ir.DataType
    # This weight's state of that name, which starts as zeros.
    state: Callable[[str], Expr]
    updates: dict[Expr, Expr] = field(default_factory=dict)

    def carry(self, name: str, update: Callable[[Expr], Expr]) -> Expr:
        """Replace a state by `update` of it, and return that."""
        self.updates[self.state(name)] = update(self.state(name))
        return self.updates[self.state(name)]

    def scalar(self, value: Expr) -> Expr:
        # onnxruntime removes a Cast there and back, and then misses its result in a branch that captures it.
        narrow = value.op.operand_of(value, "Cast")
        return narrow if narrow is not None and narrow.dtype == self.dtype else value.cast(self.dtype)

    def bias_correction(self, beta: float) -> Expr:
        """Return the bias correction of a moving average that started at zero: 1 - beta ** count."""
        op = self.count.op
        if self.count.dtype == ir.DataType.DOUBLE or not beta:
            return 1 - op.Pow(op.constant(beta, self.count.dtype), self.count)
        # Near 1, float32 would lose the difference, so that takes its series.
        x = self.count * -math.log(beta)
        return op.where(x < _SERIES_BELOW, x * (1 - x / 2 * (1 - x / 3)), 1 - op.Exp(-x))


def optimizer(function: Optimizer) -> Optimizer:
    OPTIMIZERS[function.__name__] = function
    return function


def _sqrt(x: Expr) -> Expr:
    return x.op.Sqrt(x)


def _with_decay(g: Expr, w: Expr, weight_decay: float) -> Expr:
    return g + weight_decay * w if weight_decay else g


@optimizer
def sgd(
    s: Step,
    w: Expr,
    g: Expr,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> Expr:
    direction = g = _with_decay(g, w, weight_decay)
    if momentum:
        # The first gradient is taken whole.
        damped = g * (1 - dampening * s.scalar(s.count > 1)) if dampening else g
        velocity = s.carry("velocity", lambda v: momentum * v + damped)
        direction = g + momentum * velocity if nesterov else velocity
    return w - s.scalar(s.lr) * direction


def _adam_ratio(s: Step, g: Expr, beta1: float, beta2: float, eps: float, amsgrad: bool) -> tuple[Expr, Expr]:
    """Adam's direction, as a scalar and a tensor. The moments are kept divided by 1 - beta."""
    m = s.carry("m", lambda m: beta1 * m + g)
    v = latest = s.carry("v", lambda v: beta2 * v + g**2)
    if amsgrad:
        v = s.carry("v_max", lambda most: g.op.Max(most, latest))
    root = _sqrt(s.bias_correction(beta2) / (1 - beta2))
    return root * (1 - beta1) / s.bias_correction(beta1), m / (_sqrt(v) + s.scalar(eps * root))


@optimizer
def adam(
    s: Step,
    w: Expr,
    g: Expr,
    *,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
) -> Expr:
    factor, ratio = _adam_ratio(s, _with_decay(g, w, weight_decay), beta1, beta2, eps, amsgrad)
    return w - s.scalar(s.lr * factor) * ratio


@optimizer
def adamw(
    s: Step,
    w: Expr,
    g: Expr,
    *,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
) -> Expr:
    factor, ratio = _adam_ratio(s, g, beta1, beta2, eps, amsgrad)
    decayed = w * s.scalar(1 - s.lr * weight_decay) if weight_decay else w
    return decayed - s.scalar(s.lr * factor) * ratio


@optimizer
def adamax(
    s: Step,
    w: Expr,
    g: Expr,
    *,
    lr: float = 2e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> Expr:
    g = _with_decay(g, w, weight_decay)
    m = s.carry("m", lambda m: beta1 * m + g)
    peak = s.carry("peak", lambda peak: g.op.Max(beta2 * peak, g.op.Abs(g) + eps))
    return w - s.scalar(s.lr * (1 - beta1) / s.bias_correction(beta1)) * (m / peak)


@optimizer
def adagrad(
    s: Step,
    w: Expr,
    g: Expr,
    *,
    lr: float = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
) -> Expr:
    g = _with_decay(g, w, weight_decay)
    total = s.carry("sum", lambda total: total + g**2) + initial_accumulator_value
    return w - s.scalar(s.lr / (1 + (s.count - 1) * lr_decay)) * (g / (_sqrt(total) + eps))


@optimizer
def rmsprop(
    s: Step,
    w: Expr,
    g: Expr,
    *,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
) -> Expr:
    g = _with_decay(g, w, weight_decay)
    variance = s.carry("v", lambda v: alpha * v + (1 - alpha) * g**2)
    if centered:
        variance -= s.carry("m", lambda m: alpha * m + (1 - alpha) * g) ** 2
    ratio = g / (_sqrt(variance) + eps)
    return w - s.scalar(s.lr) * (s.carry("velocity", lambda v: momentum * v + ratio) if momentum else ratio)


@optimizer
def adadelta(
    s: Step,
    w: Expr,
    g: Expr,
    *,
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
) -> Expr:
    g = _with_decay(g, w, weight_decay)
    v = s.carry("v", lambda v: rho * v + (1 - rho) * g**2)
    delta = _sqrt((s.state("moved") + eps) / (v + eps)) * g
    s.carry("moved", lambda moved: rho * moved + (1 - rho) * delta**2)
    return w - s.scalar(s.lr) * delta


@optimizer
def lamb(
    s: Step,
    w: Expr,
    g: Expr,
    *,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
) -> Expr:
    factor, ratio = _adam_ratio(s, g, beta1, beta2, eps, amsgrad=False)
    direction = _with_decay(s.scalar(factor) * ratio, w, weight_decay)
    size, length = w.reduce("ReduceL2"), direction.reduce("ReduceL2")
    trust = w.op.where((size > 0) & (length > 0), size / length, 1)
    return w - (s.scalar(s.lr) * trust) * direction
