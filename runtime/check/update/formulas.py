"""Each optimizer as its paper and PyTorch's manual state it, in NumPy. It shares nothing with the compiler.

A function takes the weight, its gradient, its state, the count of this step and the settings. It updates the
state in place, and returns the next weight.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace as Settings
from typing import Any

import numpy as np

from onnx_autodiff.runtime.check.tape.values import Array

State = dict[str, Array]


def sgd(w: Array, g: Array, state: State, t: int, s: Settings) -> Any:
    g = g + s.weight_decay * w
    if s.momentum:
        state["velocity"] = s.momentum * state["velocity"] + (g if t == 1 else (1 - s.dampening) * g)
        g = g + s.momentum * state["velocity"] if s.nesterov else state["velocity"]
    return w - s.lr * g


def _average(state: State, key: str, beta: float, value: Array) -> Array:
    """Return a moving average, which the model stores divided by 1 - beta."""
    average = beta * (state[key] * (1 - beta)) + (1 - beta) * value
    state[key] = average / (1 - beta)
    return average


def _adam_direction(g: Array, state: State, t: int, s: Settings) -> Any:
    m, v = _average(state, "m", s.beta1, g), _average(state, "v", s.beta2, g * g)
    if vars(s).get("amsgrad"):
        state["v_max"] = np.maximum(state["v_max"], state["v"])
        v = state["v_max"] * (1 - s.beta2)
    return m / (1 - s.beta1**t) / (np.sqrt(v / (1 - s.beta2**t)) + s.eps)


def adam(w: Array, g: Array, state: State, t: int, s: Settings) -> Any:
    return w - s.lr * _adam_direction(g + s.weight_decay * w, state, t, s)


def adamw(w: Array, g: Array, state: State, t: int, s: Settings) -> Any:
    return w - s.lr * (s.weight_decay * w + _adam_direction(g, state, t, s))


def lamb(w: Array, g: Array, state: State, t: int, s: Settings) -> Any:
    direction = _adam_direction(g, state, t, s) + s.weight_decay * w
    size, length = np.linalg.norm(w), np.linalg.norm(direction)
    return w - s.lr * (size / length if size and length else 1) * direction


def adamax(w: Array, g: Array, state: State, t: int, s: Settings) -> Any:
    g = g + s.weight_decay * w
    state["peak"] = np.maximum(s.beta2 * state["peak"], np.abs(g) + s.eps)
    return w - s.lr / (1 - s.beta1**t) * _average(state, "m", s.beta1, g) / state["peak"]


def adagrad(w: Array, g: Array, state: State, t: int, s: Settings) -> Any:
    g = g + s.weight_decay * w
    state["sum"] = state["sum"] + g * g
    rate = s.lr / (1 + (t - 1) * s.lr_decay)
    return w - rate * g / (np.sqrt(s.initial_accumulator_value + state["sum"]) + s.eps)


def rmsprop(w: Array, g: Array, state: State, t: int, s: Settings) -> Any:
    g = g + s.weight_decay * w
    variance = state["v"] = s.alpha * state["v"] + (1 - s.alpha) * g * g
    if s.centered:
        state["m"] = s.alpha * state["m"] + (1 - s.alpha) * g
        variance = variance - state["m"] ** 2
    direction = g / (np.sqrt(variance) + s.eps)
    if s.momentum:
        direction = state["velocity"] = s.momentum * state["velocity"] + direction
    return w - s.lr * direction


def adadelta(w: Array, g: Array, state: State, t: int, s: Settings) -> Any:
    g = g + s.weight_decay * w
    state["v"] = s.rho * state["v"] + (1 - s.rho) * g * g
    delta = np.sqrt(state["moved"] + s.eps) / np.sqrt(state["v"] + s.eps) * g
    state["moved"] = s.rho * state["moved"] + (1 - s.rho) * delta * delta
    return w - s.lr * delta


FORMULAS: dict[str, Callable[[Array, Array, State, int, Settings], Array]] = {
    formula.__name__: formula for formula in (sgd, adam, adamw, lamb, adamax, adagrad, rmsprop, adadelta)
}
# The state that is never negative.
SQUARES = ("v", "v_max", "sum", "moved")
