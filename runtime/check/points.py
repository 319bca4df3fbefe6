"""Choosing the points at which gradients are compared."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnx_autodiff.runtime.check.derivatives import objective
from onnx_autodiff.runtime.check.inputs import synthetic, targets
from onnx_autodiff.runtime.check.tape.recording import Tape, TooLong
from onnx_autodiff.runtime.check.tape.values import Values, is_float, noise, norm, tensors
from onnx_autodiff.runtime.check.under_test import ModelUnderTest
from onnx_autodiff.runtime.engine.ort import RunError

_ENDLESS_TRIES = 2
_NUDGE = 0.02
_MANY_ZEROS = 0.25
# The operands that are only added, so that their being zero hides no other gradient.
_BIASES = {"Add": (0, 1), "Sub": (0, 1), "BatchNormalization": (2,), "LayerNormalization": (2,)}
_BIASES |= dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "InstanceNormalization"), (2,))


@dataclass(frozen=True)
class Point:
    feeds: Values
    tape: Tape


def at(tested: ModelUnderTest, feeds: Values) -> Point:
    return Point(feeds, tested.record(feeds))


def synthetic_point(tested: ModelUnderTest) -> tuple[synthetic.Recipe, Point]:
    """Return a point at which the model runs and is as finite as can be."""
    return _most_finite(tested, *_first_that_runs(tested))


def other_feeds(
    tested: ModelUnderTest, recipe: synthetic.Recipe | None
) -> Iterator[tuple[int, Callable[[], Values]]]:
    """Yield synthetic inputs besides those of `recipe`, each with its variant's number, made on demand."""
    if recipe is None:
        recipe = synthetic_point(tested)[0]
        yield 0, functools.partial(feeds_of, tested, recipe)
    multiple = targets.batch_multiple(tested.manifest.losses)
    for variation in synthetic.variations(tested.required, recipe, multiple):
        yield variation.variant, functools.partial(feeds_of, tested, variation)


def in_place_of_zeros(tested: ModelUnderTest, point: Point) -> Values:
    """Return random values for the weights that start at zero, which would hide the gradients before them."""
    tape, random, weights = point.tape, np.random.default_rng(2), {}
    factors = {
        slot
        for step in tape.steps
        for position, slot in enumerate(step.inputs)
        if position not in _BIASES.get(step.kernel.name, ())
    }
    data = {port.name for port in tested.required if port.name not in tested.manifest.state}
    for name in tested.movable:
        value = tape[name]
        if name in data or tape.slots[name] not in factors or not isinstance(value, np.ndarray):
            continue
        if value.size and np.count_nonzero(value) <= (1 - _MANY_ZEROS) * value.size:
            # As in a fresh layer, whichever end of its shape counts the outputs.
            fan_in = value.size / min(value.shape[0], value.shape[-1]) if value.ndim > 1 else 1
            entries = noise(random, value)
            entries = (entries + np.sign(entries)) * value.dtype.type(0.25 / fan_in**0.5)
            weights[name] = np.where(value == 0, entries, value)
    return weights


def with_repeats(tested: ModelUnderTest, feeds: Values) -> Values:
    """Return replacements for those of `feeds` that look rows up in a table, and name none of them twice."""
    lookups = (port for port in tested.required if synthetic.is_lookup(port))
    given = {str(port.name): feeds[str(port.name)] for port in lookups}
    return {name: synthetic.repeated(x) for name, x in given.items() if 1 < x.size == np.unique(x).size}


def nudged(tested: ModelUnderTest, point: Point, names: Collection[str], variant: int = 0) -> Values:
    """Return feeds nearby that lie on no kink: float inputs and the weights in `names` move a little."""
    random = np.random.default_rng([1, variant])
    feeds = point.feeds | {name: point.tape[name] for name in names if name in tested.movable}
    for name, value in feeds.items():
        if not isinstance(value, np.ndarray) or not is_float(value) or not value.size:
            continue
        # Masks and counts must stay whole, and targets valid.
        if name in names or not (np.array_equal(value, value.round()) or name in tested.manifest.losses):
            typical = min(1.0, norm(np.nan_to_num(value)) / value.size**0.5) or 1.0
            feeds[name] = np.asarray(value + _NUDGE * typical * noise(random, value))
    return feeds


def feeds_of(tested: ModelUnderTest, recipe: synthetic.Recipe) -> Values:
    feeds = synthetic.synthesise(tested.required, recipe)
    if tested.manifest.losses:
        feeds |= targets.synthesise(tested.manifest.losses, feeds, tested.predict(feeds))
    return feeds


def _point(tested: ModelUnderTest, recipe: synthetic.Recipe) -> Point:
    return at(tested, feeds_of(tested, recipe))


def _first_that_runs(tested: ModelUnderTest) -> tuple[synthetic.Recipe, Point]:
    errors: list[RunError] = []
    for recipe in synthetic.recipes(tested.required, targets.batch_multiple(tested.manifest.losses)):
        try:
            return recipe, _point(tested, recipe)
        except RunError as error:
            errors.append(type(error)(str(error)))  # Without the traceback, which holds the whole tape.
        if sum(isinstance(error, TooLong) for error in errors) == _ENDLESS_TRIES:
            break
    raise errors[0]


def _most_finite(
    tested: ModelUnderTest, recipe: synthetic.Recipe, point: Point
) -> tuple[synthetic.Recipe, Point]:
    best = finite_fraction(tested, point)
    for floats in synthetic.FLOATS:
        if best == 1:
            break
        with contextlib.suppress(RunError):
            other = _point(tested, replace(recipe, floats=floats))
            if (fraction := finite_fraction(tested, other)) > best:
                best, recipe, point = fraction, replace(recipe, floats=floats), other
    return recipe, point


def finite_fraction(tested: ModelUnderTest, point: Point) -> float:
    arrays = [array for name in objective.terms(tested.manifest) for array in tensors(point.tape[name])]
    return min((float(np.isfinite(array).mean()) for array in arrays if array.size), default=1)
