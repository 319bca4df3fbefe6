"""Choosing the points at which gradients are compared."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnx_autodiff.compiler import graphs
from onnx_autodiff.runtime.numerics import made_up, objective, targets
from onnx_autodiff.runtime.numerics.arrays import Values, is_float, noise, norm, tensors
from onnx_autodiff.runtime.numerics.subject import Subject
from onnx_autodiff.runtime.numerics.tape import Tape, TooLong
from onnx_autodiff.runtime.session import RunError

_ENDLESS_TRIES = 2
_NUDGE = 0.02


@dataclass(frozen=True)
class Point:
    feeds: Values
    tape: Tape


def made_up_points(subject: Subject) -> Iterator[Point]:
    """A point at which the model runs, then others for as long as they reach new branches of its Ifs."""
    recipe, point = _most_finite(subject, *_first_that_runs(subject))
    yield point
    ifs = [node for graph in graphs.nested(subject.graph) for node in graph if graphs.is_op(node, "If")]
    taken = set(point.tape.branches)
    for variation in made_up.variations(subject.required, recipe):
        if all(len(taken.intersection(graphs.subgraphs(node))) != 1 for node in ifs):
            return
        try:
            point = _point(subject, variation)
        except TooLong:
            return
        except RunError:
            continue
        if point.tape.branches - taken and _finite_share(subject, point) == 1:
            taken |= point.tape.branches
            yield point


def nudged(subject: Subject, point: Point, names: Collection[str]) -> Point:
    """A point nearby that lies on no kink: float inputs move a little, and so do the weights in `names`."""
    random = np.random.default_rng(1)
    inputs = {port.name for port in subject.graph.inputs}
    feeds = point.feeds | {name: point.tape[name] for name in names if name in inputs}
    for name, value in feeds.items():
        if not isinstance(value, np.ndarray) or not is_float(value) or not value.size:
            continue
        # Masks and counts must stay whole, and targets valid.
        if name in names or not (np.array_equal(value, value.round()) or name in subject.manifest.losses):
            typical = min(1.0, norm(np.nan_to_num(value)) / value.size**0.5) or 1.0
            feeds[name] = np.asarray(value + _NUDGE * typical * noise(random, value))
    return Point(feeds, subject.record(feeds))


def _point(subject: Subject, recipe: made_up.Recipe) -> Point:
    feeds = made_up.make_up(subject.required, recipe)
    if subject.manifest.losses:
        feeds |= targets.make_up(subject.manifest.losses, feeds, subject.predict(feeds))
    return Point(feeds, subject.record(feeds))


def _first_that_runs(subject: Subject) -> tuple[made_up.Recipe, Point]:
    errors: list[RunError] = []
    for recipe in made_up.recipes(subject.required):
        try:
            return recipe, _point(subject, recipe)
        except RunError as error:
            errors.append(type(error)(str(error)))  # Without the traceback, which holds the whole tape.
        if sum(isinstance(error, TooLong) for error in errors) == _ENDLESS_TRIES:
            break
    raise errors[0]


def _most_finite(subject: Subject, recipe: made_up.Recipe, point: Point) -> tuple[made_up.Recipe, Point]:
    best = _finite_share(subject, point)
    for floats in made_up.FLOATS:
        if best == 1:
            break
        with contextlib.suppress(RunError):
            other = _point(subject, replace(recipe, floats=floats))
            if (share := _finite_share(subject, other)) > best:
                best, recipe, point = share, replace(recipe, floats=floats), other
    return recipe, point


def _finite_share(subject: Subject, point: Point) -> float:
    arrays = [array for name in objective.terms(subject.manifest) for array in tensors(point.tape[name])]
    return min((float(np.isfinite(array).mean()) for array in arrays if array.size), default=1)
