"""One step of an RNN, a GRU and an LSTM. What does not depend on the state is done for all steps at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_autodiff.compiler.build.expr import Dim, Expr
from onnx_autodiff.compiler.errors import Unsupported

Activation = Callable[[Expr], Expr]

# Each formula, and the defaults of the parameters that it takes: alpha, and then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], Sequence[float]]] = {
    "relu": (lambda x: x.op.Relu(x), ()),
    "tanh": (lambda x: x.op.Tanh(x), ()),
    "sigmoid": (lambda x: x.op.Sigmoid(x), ()),
    "softsign": (lambda x: x.op.Softsign(x), ()),
    "softplus": (lambda x: x.op.Softplus(x), ()),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (0.0, 0.0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * x.op.Tanh(beta * x), (0.0, 0.0)),
    "hardsigmoid": (lambda alpha, beta, x: x.op.HardSigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "leakyrelu": (lambda alpha, x: x.op.LeakyRelu(x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: x.op.ThresholdedRelu(x, alpha=alpha), (0.0,)),
    "elu": (lambda alpha, x: x.op.Elu(x, alpha=alpha), (1.0,)),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def activation_functions(
    op_type: str, passes: int, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[list[Activation]]:
    """Return the functions of each pass. A parameter goes to the next function that takes one."""
    each = len(_USUAL[op_type])
    names = names or _USUAL[op_type] * passes
    if len(names) < each * passes:
        raise Unsupported(f"it lists {len(names)} activations, and needs {each * passes}")
    supplies = iter(alphas), iter(betas)
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"the activation {name!r} is not in the standard")
        formula, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        functions.append(functools.partial(formula, *parameters))
    return [functions[i * each : (i + 1) * each] for i in range(passes)]


def with_shape(x: Expr, *shape: Dim) -> Expr:
    """Return `x` in a shape that inference can follow, so that no step has to undo any broadcasting."""
    return x if x.facts.shape == tuple(map(x.op.size_of, shape)) else x.reshape(x.op.pack(shape))


@dataclass(frozen=True)
class Layer:
    """One direction of a recurrent node. `x` is [time, batch, features]."""

    x: Expr
    hidden: Dim
    functions: Sequence[Activation]
    clip: float | None
    w: Expr
    r: Expr
    b: Expr | None
    peepholes: Expr | None

    def gates(self, x: Expr, *counts: int) -> list[Expr]:
        """Return `x` in parts, each as wide as so many gates."""
        return x.op.multi("Split", len(counts), x, [count * self.hidden for count in counts], axis=-1)

    def recurrence(self, count: int) -> Expr:
        return with_shape(self.r, count * self.hidden, self.hidden).mT

    def bias(self, count: int) -> Expr | None:
        return None if self.b is None else self.b.op.Add(*self.gates(self.b, count, count))

    def project(self, count: int, bias: Expr | None) -> Expr:
        steps, batch, features = self.x.shape
        rows = self.x.op.Gemm(self.x.reshape([steps * batch, features]), self.w, bias, transB=1)
        return with_shape(rows, steps, batch, count * self.hidden)

    def activate(self, index: int, x: Expr) -> Expr:
        return self.functions[index](x if self.clip is None else x.op.Clip(x, -self.clip, self.clip))


class Cell(NamedTuple):
    projections: list[Expr]
    # From a slice of each projection, and the states, to the next states.
    step: Callable[..., list[Expr]]


def rnn(layer: Layer) -> Cell:
    r = layer.recurrence(1)
    return Cell([layer.project(1, layer.bias(1))], lambda x, h: [layer.activate(0, x.op.Gemm(h, r, x))])


def gru(layer: Layer, *, linear_before_reset: int = 0) -> Cell:
    op, bias, inner_bias = layer.x.op, layer.bias(3), None
    r_gates, r_new = layer.gates(layer.recurrence(3), 2, 1)
    if linear_before_reset and layer.b is not None:
        w_gates_bias, w_new_bias, r_gates_bias, inner_bias = layer.gates(layer.b, 2, 1, 2, 1)
        bias = op.concat([w_gates_bias + r_gates_bias, w_new_bias])

    def step(x_gates: Expr, x_new: Expr, h: Expr) -> list[Expr]:
        update, reset = layer.gates(layer.activate(0, op.Gemm(h, r_gates, x_gates)), 1, 1)
        if linear_before_reset:
            new = layer.activate(1, x_new + reset * op.Gemm(h, r_new, inner_bias))
        else:
            new = layer.activate(1, op.Gemm(reset * h, r_new, x_new))
        return [new + update * (h - new)]

    return Cell(layer.gates(layer.project(3, bias), 2, 1), step)


def lstm(layer: Layer, *, input_forget: int = 0) -> Cell:
    op, r = layer.x.op, layer.recurrence(4)
    peepholes = [] if layer.peepholes is None else layer.gates(layer.peepholes, 1, 1, 1)

    def step(x: Expr, h: Expr, c: Expr) -> list[Expr]:
        sums = layer.gates(op.Gemm(h, r, x), 1, 1, 1, 1)

        def gate(index: int, seen: Expr) -> Expr:
            return layer.activate(0, sums[index] + peepholes[index] * seen if peepholes else sums[index])

        write = gate(0, c)
        following = (1 - write if input_forget else gate(2, c)) * c + write * layer.activate(1, sums[3])
        # The cell state is not clipped.
        return [gate(1, following) * layer.functions[2](following), following]

    return Cell([layer.project(4, layer.bias(4))], step)


CELLS: dict[str, Callable[..., Cell]] = {"RNN": rnn, "GRU": gru, "LSTM": lstm}
