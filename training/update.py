"""A whole update around an optimizer: loss scaling, accumulation, clipping, and the state they carry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler import flow
from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.expr import DOUBLE, FLOAT, INT64, Expr, widened
from onnx_autodiff.compiler.shapes.facts import HALF_TYPES, Array, Facts, declare
from onnx_autodiff.compiler.shapes.sizes import unknown
from onnx_autodiff.training.optimizers import OPTIMIZERS, Step
from onnx_autodiff.training.settings import defaults_of, parse_settings, split_name

# The half-precision types, each with its largest relative rounding error.
_HALF_ROUNDING = {ir.DataType.FLOAT16: 2.0**-11, ir.DataType.BFLOAT16: 2.0**-8}
# The keys that every optimizer takes.
_SHARED = {"decay": "all", "maximize": False, "loss_scale": 4096.0}
_BELOW_ONE = ("beta1", "beta2")
_STEPS_BEFORE_DOUBLING = 1000

# From each state input to its next value.
Updates = dict[Expr, Expr]


@dataclass(frozen=True)
class Recipe:
    name: str
    settings: Mapping[str, Any]
    clip_norm: float | None
    accumulate: int

    @classmethod
    def parse(cls, text: str, clip_norm: float | None = None, accumulate: int = 1) -> Recipe:
        name, rest = split_name("--optimizer", text, OPTIMIZERS)
        settings = parse_settings(f"--optimizer {name}", rest, defaults_of(OPTIMIZERS[name]) | _SHARED)
        for key, value in settings.items():
            if isinstance(value, float) and (value < 0 or (key in _BELOW_ONE and value >= 1)):
                raise UsageError(f"--optimizer {name} {key} is out of range at {value:g}.")
        if settings["decay"] not in ("all", "matrices"):
            raise UsageError(f"--optimizer {name} decay is all or matrices, not '{settings['decay']}'.")
        if settings.get("nesterov") and (settings["dampening"] or not settings["momentum"]):
            raise UsageError("--optimizer sgd nesterov needs a momentum, and no dampening.")
        if not settings["loss_scale"]:
            raise UsageError(f"--optimizer {name} loss_scale must be above 0.")
        return cls(name, settings, clip_norm, accumulate)


class Update:
    """Builds one update. Its state becomes inputs of the graph that `op` starts in."""

    def __init__(self, op: Builder, recipe: Recipe, halves: bool) -> None:
        self.op, self.recipe, self._graph = op, recipe, op.graph
        self._slots: dict[tuple[Expr, str], Expr] = {}
        self.learning_rate = self._scalar("learning_rate", recipe.settings["lr"], FLOAT)
        self.step = self._scalar("step", 0, INT64)
        # Small gradients underflow in half precision, so the loss is scaled up on the way back.
        self.loss_scale = self._scalar("loss_scale", recipe.settings["loss_scale"], FLOAT) if halves else None

    def unscaled(self, gradient: Expr) -> Expr:
        wide = widened(gradient)
        return wide if self.loss_scale is None else wide / self.loss_scale.cast(wide.dtype)

    def __call__(self, gradients: Mapping[Expr, Expr]) -> Updates:
        """`gradients` maps each weight to its unscaled gradient."""
        every = self.recipe.accumulate
        if every == 1:
            return self._if_finite(gradients)
        runs = self._scalar("accumulated", 0, INT64)
        totals = {w: self._slot(w, "accumulated") + g for w, g in gradients.items()}

        def apply() -> Updates:
            emptied = {self._slot(w, "accumulated"): self.op.zeros_like(total) for w, total in totals.items()}
            return self._if_finite({w: total / every for w, total in totals.items()}) | emptied

        waiting = {self._slot(w, "accumulated"): total for w, total in totals.items()}
        return self._either((runs + 1).equals(every), apply, waiting) | {runs: (runs + 1) % every}

    def _if_finite(self, gradients: Mapping[Expr, Expr]) -> Updates:
        """With a loss scale, an overflow skips the update and halves the scale."""
        scale = self.loss_scale
        if scale is None:
            return self._apply(gradients)
        streak = self._scalar("loss_scale_streak", 0, INT64)

        def apply() -> Updates:
            following = (streak + 1) % _STEPS_BEFORE_DOUBLING
            return self._apply(gradients) | {
                streak: following,
                scale: scale * (1 + following.equals(0).cast(FLOAT)),
            }

        finite = _norm(gradients) < np.inf
        return self._either(finite, apply, {streak: self.op.constant(0), scale: scale / 2})

    def _either(self, condition: Expr, then: Callable[[], Updates], otherwise: Updates) -> Updates:
        """What `otherwise` does not mention stays as it is."""
        updates: Updates = {}

        def updated() -> list[Expr]:
            updates.update(then())
            return list(updates.values())

        results = flow.branch(self.op, condition, updated, lambda: [otherwise.get(x, x) for x in updates])
        return dict(zip(updates, results, strict=True))

    def _apply(self, gradients: Mapping[Expr, Expr]) -> Updates:
        recipe, op = self.recipe, self.op
        if recipe.clip_norm is not None:
            shrink = op.Min(recipe.clip_norm / (_norm(gradients) + 1e-6), 1)
            gradients = {w: g * shrink.cast(g.dtype) for w, g in gradients.items()}
        count = self.step + 1
        settings = {key: value for key, value in recipe.settings.items() if key not in _SHARED}
        weights: Updates = {}
        states: Updates = {self.step: count}
        for w, g in gradients.items():
            step = Step(
                self.learning_rate.cast(DOUBLE), count.cast(DOUBLE), g.dtype, functools.partial(self._slot, w)
            )
            exempt = (
                recipe.settings["decay"] == "matrices" and sum(size != 1 for size in w.facts.shape or ()) < 2
            )
            with op.serving(f"{w.value.name}/{recipe.name}"):
                master = self._master(w)
                g = -g if recipe.settings["maximize"] else g
                new = OPTIMIZERS[recipe.name](
                    step, master, g, **settings | ({"weight_decay": 0.0} if exempt else {})
                )
                weights[w] = new.cast(w.dtype)
            states |= step.updates if master is w else step.updates | {self._slot(w, "master"): new}
        return weights | states

    def _master(self, w: Expr) -> Expr:
        """A half-precision weight would lose small updates, so a float32 copy takes them."""
        if w.dtype not in HALF_TYPES:
            return w
        # The copy starts as zeros, like all state. It counts only where the weight is its rounding.
        kept, wide = self._slot(w, "master"), w.cast(FLOAT)
        return self.op.where(
            self.op.Abs(kept - wide) <= self.op.Abs(wide) * _HALF_ROUNDING[w.dtype] + 2**-25, kept, wide
        )

    def _slot(self, w: Expr, name: str) -> Expr:
        if (w, name) not in self._slots:
            dtype = FLOAT if w.dtype in HALF_TYPES else w.dtype
            # Nobody can make zeros of a dynamic shape in advance, but a single one broadcasts.
            start = None if w.facts.static_shape is not None else np.zeros([1] * w.rank, dtype.numpy())
            facts = Facts(dtype, w.facts.shape if start is None else tuple(unknown() for _ in range(w.rank)))
            self._slots[w, name] = self._input(f"{w.value.name}_{name}", facts, start)
        return self._slots[w, name]

    def _scalar(self, name: str, start: float, dtype: ir.DataType) -> Expr:
        return self._input(name, Facts(dtype, ()), np.array(start, dtype.numpy()))

    def _input(self, name: str, facts: Facts, start: Array | None) -> Expr:
        x = self.op.placeholder(name, facts)
        self._graph.inputs.append(declare(x.value, facts))
        if start is not None:
            x.value.const_value = ir.Tensor(start)
            self._graph.register_initializer(x.value)
        return x


def _norm(gradients: Mapping[Expr, Expr]) -> Expr:
    squares = [g.reduce("ReduceSumSquare").cast(FLOAT) for g in gradients.values()]
    op = squares[0].op
    return op.Sqrt(op.concat([square.unsqueeze(0) for square in squares]).sum())
