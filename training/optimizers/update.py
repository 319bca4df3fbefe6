"""A whole update around an optimizer: loss scaling, accumulation, clipping, and the state they carry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import DOUBLE, FLOAT, INT64, Builder, Expr, widened
from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.shapes.facts import HALF_TYPES, Array, Facts, declare
from onnx_autodiff.compiler.shapes.sizes import unknown
from onnx_autodiff.training.optimizers.catalogue import OPTIMIZERS, Step
from onnx_autodiff.training.settings import defaults_of, parse_settings, split_name

# The half-precision types, each with its largest relative rounding error.
_HALF_ROUNDING = {ir.DataType.FLOAT16: 2.0**-11, ir.DataType.BFLOAT16: 2.0**-8}
# The keys that every optimizer takes.
_SHARED = {"decay": "all", "maximize": False, "loss_scale": 4096.0}
_BELOW_ONE = ("beta1", "beta2")
_STEPS_BEFORE_DOUBLING = 1000
# A scale that had fallen to 0 could never recover.
_LEAST_LOSS_SCALE = 2.0**-14

# From each state input to its next value.
Updates = dict[Expr, Expr]
# From a weight to a bool scalar.
Flags = Mapping[Expr, Expr]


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


@dataclass(frozen=True)
class Part:
    """The unscaled gradient of some terms of the loss, by weight, and what their mean divides by."""

    gradients: Mapping[Expr, Expr]
    count: Expr | None = None


class Update:
    """Builds one update. Its state becomes inputs of the graph that `op` starts in.

    All state but the weights and the loss scale starts as zeros.
    """

    def __init__(
        self,
        op: Builder,
        recipe: Recipe,
        has_float16: bool,
        undecayed: Collection[ir.Value],
        lr_scales: Mapping[ir.Value, float],
    ) -> None:
        self.lr_scales = lr_scales
        self.op, self.recipe, self._graph, self._undecayed = op, recipe, op.graph, undecayed
        # The inputs that it has made, by role.
        self.scalars: dict[str, Expr] = {}
        self.slots: dict[tuple[Expr, str], Expr] = {}
        # Under accumulation: what the window holds after this run, and whether it is full.
        self.window: Updates = {}
        self.is_due: Expr | None = None
        self.learning_rate = self._scalar("learning_rate", FLOAT, recipe.settings["lr"])
        self.step = self._scalar("step", INT64)
        # Small gradients underflow in half precision, so the loss is scaled up on the way back.
        self.loss_scale = (
            self._scalar("loss_scale", FLOAT, recipe.settings["loss_scale"]) if has_float16 else None
        )

    def unscaled(self, gradient: Expr) -> Expr:
        wide = widened(gradient)
        return wide if self.loss_scale is None else wide / self.loss_scale.cast(wide.dtype)

    def __call__(self, weights: Sequence[Expr], parts: Sequence[Part], reached: Flags) -> Updates:
        """`reached` says, of the weights that a run may not use, whether this one did."""
        if self.recipe.accumulate == 1:
            (part,) = parts
            return self._if_finite(part.gradients, reached)
        runs = self._scalar("accumulated", INT64)
        self.window[runs] = length = runs + 1
        sums: dict[Expr, list[tuple[Expr, Expr]]] = {w: [] for w in weights}
        for number, part in enumerate(parts):
            suffix = f"_{number}" if number else ""
            run_weight, divisor = self._weigh(part.count, length, suffix)
            for w, g in part.gradients.items():
                slot = self._slot(w, f"accumulated{suffix if sums[w] else ''}")
                self.window[slot] = slot + (g if run_weight is None else g * run_weight.cast(g.dtype))
                sums[w].append((self.window[slot], divisor))
        idle = {w: self._counter(w, "idle") for w in reached}
        self.window |= {idle[w]: idle[w] + (~flag).cast(INT64) for w, flag in reached.items()}

        def apply() -> Updates:
            means = {w: summed([x / n.cast(x.dtype) for x, n in terms]) for w, terms in sums.items()}
            emptied = {state: self.op.zeros_like(total) for state, total in self.window.items()}
            return self._if_finite(means, {w: self.window[idle[w]] < length for w in reached}) | emptied

        self.is_due = length >= self.recipe.accumulate
        return self._either(self.is_due, apply, self.window)

    def _weigh(self, count: Expr | None, length: Expr, suffix: str) -> tuple[Expr | None, Expr]:
        """This run's weight in its window, and the sum of the weights so far.

        The unit is the first run's count, and the state holds only how far the sum exceeds the number of
        runs. So equal runs give their plain mean, as do those of a state that lacks these two scalars.
        """
        if count is None:
            return None, length
        unit, surplus = (self._scalar(f"accumulated_{x}{suffix}", count.dtype) for x in ("unit", "surplus"))
        self.window[unit] = self.op.where(unit > 0, unit, count)
        run_weight = count / self.window[unit]
        self.window[surplus] = surplus + (run_weight - 1)
        return run_weight, length.cast(count.dtype) + self.window[surplus]

    def _if_finite(self, gradients: Mapping[Expr, Expr], reached: Flags) -> Updates:
        """With a loss scale, an overflow skips the update and halves the scale."""
        scale = self.loss_scale
        if scale is None:
            return self._apply(gradients, reached)
        streak, skipped = self._scalar("loss_scale_streak", INT64), self._scalar("skipped", INT64)

        def apply() -> Updates:
            following = (streak + 1) % _STEPS_BEFORE_DOUBLING
            return self._apply(gradients, reached) | {
                streak: following,
                scale: scale * (1 + following.equals(0).cast(FLOAT)),
            }

        halved = self.op.Max(scale / 2, _LEAST_LOSS_SCALE)
        overflowed = {streak: self.op.constant(0), scale: halved, skipped: skipped + 1}
        return self._either(_norm(gradients) < np.inf, apply, overflowed)

    def _either(self, condition: Expr, then: Callable[[], Updates], otherwise: Updates) -> Updates:
        """What a side does not mention stays as it is."""
        updates: Updates = {}

        def updated() -> list[Expr]:
            updates.update(then())
            updates.update({x: x for x in otherwise if x not in updates})
            return list(updates.values())

        if self.op.context.quirks.if_loses_host_values:
            updated()
            return {x: self.op.where(condition, new, otherwise.get(x, x)) for x, new in updates.items()}
        results = control_flow.branch(
            self.op, condition, updated, lambda: [otherwise.get(x, x) for x in updates]
        )
        return dict(zip(updates, results, strict=True))

    def _apply(self, gradients: Mapping[Expr, Expr], reached: Flags) -> Updates:
        if self.recipe.clip_norm is not None:
            shrink = self.op.Min(self.recipe.clip_norm / (_norm(gradients) + 1e-6), 1)
            gradients = {w: g * shrink.cast(g.dtype) for w, g in gradients.items()}
        count = self.step + 1
        updates: Updates = {self.step: count}
        for w, g in gradients.items():
            if w in reached:
                # As with PyTorch's grad=None, the weight has a step count of its own.
                missed = self._counter(w, "missed")
                move = functools.partial(self._move, w, g, count - missed)
                updates |= self._either(reached[w], move, {missed: missed + 1})
            else:
                updates |= self._move(w, g, count)
        return {w: updates[w] for w in gradients} | updates

    def _move(self, w: Expr, g: Expr, count: Expr) -> Updates:
        """One weight's step, the `count`th that it takes."""
        recipe = self.recipe
        settings = {key: value for key, value in recipe.settings.items() if key not in _SHARED}
        settings |= {"weight_decay": 0.0} if w.value in self._undecayed else {}
        wide = g.dtype if self.op.context.quirks.lacks_float64 else DOUBLE
        lr = self.learning_rate.cast(wide) * self.lr_scales.get(w.value, 1)
        step = Step(lr, count.cast(wide), g.dtype, functools.partial(self._slot, w))
        with self.op.serving(f"{w.value.name}/{recipe.name}"):
            master = self._master(w)
            new = OPTIMIZERS[recipe.name](step, master, -g if recipe.settings["maximize"] else g, **settings)
            updates = {w: new.cast(w.dtype)} | step.updates
        return updates if master is w else updates | {self._slot(w, "master"): new}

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
        if (w, name) not in self.slots:
            dtype = FLOAT if w.dtype in HALF_TYPES else w.dtype
            # Nobody can make zeros of a dynamic shape in advance, but a single one broadcasts.
            start = None if w.facts.static_shape is not None else np.zeros([1] * w.rank, dtype.numpy())
            facts = Facts(dtype, w.facts.shape if start is None else tuple(unknown() for _ in range(w.rank)))
            self.slots[w, name] = self._input(f"{w.value.name}_{name}", facts, start)
        return self.slots[w, name]

    def _counter(self, w: Expr, name: str) -> Expr:
        self.slots[w, name] = self._input(f"{w.value.name}_{name}", Facts(INT64, ()), np.zeros((), np.int64))
        return self.slots[w, name]

    def _scalar(self, name: str, dtype: ir.DataType, start: float = 0) -> Expr:
        self.scalars[name] = self._input(name, Facts(dtype, ()), np.array(start, dtype.numpy()))
        return self.scalars[name]

    def _input(self, name: str, facts: Facts, start: Array | None) -> Expr:
        x = self.op.placeholder(name, facts)
        self._graph.inputs.append(declare(x.value, facts))
        if start is not None:
            x.value.const_value = ir.Tensor(start)
            self._graph.register_initializer(x.value)
        return x


def summed(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


def _norm(gradients: Mapping[Expr, Expr]) -> Expr:
    squares = [g.reduce("ReduceSumSquare").cast(FLOAT) for g in gradients.values()]
    op = squares[0].op
    return op.Sqrt(op.concat([square.unsqueeze(0) for square in squares]).sum())
