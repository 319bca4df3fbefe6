"""Compares a training step's next state with `NextState`, in each situation that its update tells apart."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.runtime.check import steps
from onnx_autodiff.runtime.check.tape.values import Array, Values, norm
from onnx_autodiff.runtime.check.under_test import ModelUnderTest
from onnx_autodiff.runtime.check.update.formulas import FORMULAS, SQUARES
from onnx_autodiff.runtime.check.update.next_state import STEPS_BEFORE_DOUBLING, Entries, NextState, windows

_TOLERANCE = 1e-4  # Of the change in a tensor.
_TOLERANCE_OF_NORMS = 2e-3  # Where a float32 sum over whole tensors takes part.
_ROUNDINGS = 4
_SAMPLE = 4096
_PATTERN = 1021  # A prime, so that the synthetic state does not repeat from row to row.
_LEARNING_RATE = 0.37  # Large, so that a weight decay of 0.01 is far above float32's rounding.
_STEP = 6


def obstacle(manifest: Manifest, outputs: Values) -> str | None:
    """Return why the update cannot be compared, if so."""
    if manifest.update.get("optimizer") not in FORMULAS:
        return "the manifest does not describe it; compile the model again"
    return None if steps.is_moderate(manifest, outputs) else "the loss or a gradient overflows"


def fault(tested: ModelUnderTest, feeds: Values, outputs: Values) -> str | None:
    """Return what is wrong with the update, given the `outputs` of the float32 copy for `feeds`."""
    # The instrumented copy has float32 weights, so it shows nothing of how the float16 ones are kept.
    run = tested.run_in_float16 if tested.is_float16 else tested.run
    feeds = tested.in_written_types(feeds)
    for situation, state in _situations(tested, feeds, outputs):
        found = run(feeds | state) if state or tested.is_float16 else outputs
        fed = functools.partial(tested.fed_as_written, feeds=feeds | state)
        expected = NextState(tested.manifest, fed, found)
        if tested.loss_scale or steps.is_moderate(tested.manifest, found):
            for name in _mismatches(tested, feeds | state, found, expected):
                optimizer = tested.manifest.update["optimizer"]
                return f"The next value of '{name}' is not what {optimizer} gives {situation}."
    return None


def _situations(tested: ModelUnderTest, feeds: Values, outputs: Values) -> Iterator[tuple[str, Values]]:
    """Yield a description, and the inputs that bring it about."""
    manifest, recipe = tested.manifest, tested.manifest.update
    yield "in its first run", {}
    length = float(np.linalg.norm([norm(outputs[port]) for port in manifest.applied.values()]))
    clip, every = recipe["clip_norm"], recipe["accumulate"]
    state = functools.partial(_synthetic_state, tested, feeds, outputs)
    if clip is None or not length:
        yield "in a later update", state(1.0, every - 1)
    else:
        # The first run of a step without a window has shown the other side of the limit.
        for factor in (3.0, 0.2) if every > 1 else (3.0 if length < clip else 0.2,):
            yield (
                f"for a gradient {'above' if factor > 1 else 'below'} --clip-norm",
                (state(factor * clip / length, every - 1)),
            )
    if every > 2:
        yield "before the end of a window", state(1.0, every - 2)
    if tested.loss_scale:
        yield "after an overflow", state(1.0, every - 1, overflow=True)


def _synthetic_state(
    tested: ModelUnderTest, feeds: Values, outputs: Values, gain: float, runs: int, *, overflow: bool = False
) -> Values:
    """Return state of the size that gradients `gain` times these would leave, `runs` runs into a window."""
    manifest, recipe = tested.manifest, tested.manifest.update
    random = np.random.default_rng(0)
    scalars = {"learning_rate": _LEARNING_RATE, "step": _STEP, "accumulated": runs, "skipped": 3}
    # A small scale, so that this run does not overflow by itself.
    scalars |= {"loss_scale": 2.0, "loss_scale_streak": STEPS_BEFORE_DOUBLING - 1}
    state: Values = {name: scalars[role] for role, name in recipe["scalars"].items() if role in scalars}
    # The parts of a loss must have equal weights in their window, and that of an uncounted part is 1.
    run_weight, more = (1.0, 0.0) if None in recipe["counts"] else (1.7 * min(gain, 1.0), 0.4)
    for count, unit, surplus in windows(manifest):
        state |= {unit: outputs[count] / run_weight, surplus: more}
    state = {name: np.asarray(value, tested.fed(name, feeds).dtype) for name, value in state.items()}
    if recipe["accumulate"] == 1:
        state[steps.GAIN] = np.array(np.inf if overflow else gain, np.float32)
    for weight, slots in recipe["slots"].items():
        gradient = outputs[manifest.applied[weight]]
        typical = gain * (norm(gradient) / max(gradient.size, 1) ** 0.5 or 1e-3)
        for role, name in slots.items():
            pattern = random.uniform(0.5, 1.5, _PATTERN)
            if role in ("missed", "idle"):
                state[name] = np.array(2 if role == "missed" else runs // 2, np.int64)
            elif role == "master":  # Too near the weight to round to another.
                state[name] = tested.fed_as_written(weight, feeds).astype(np.float32) * np.float32(1 + 2**-13)
            elif role in SQUARES:
                state[name] = np.resize((8 * typical**2 * pattern).astype(gradient.dtype), gradient.shape)
            else:
                size = typical * (recipe["accumulate"] if role.startswith("accumulated") else 1)
                size = np.inf if overflow and role.startswith("accumulated") else size
                pattern *= size * random.choice([-1, 1], _PATTERN)
                state[name] = np.resize(pattern.astype(gradient.dtype), gradient.shape)
    return state


def _mismatches(tested: ModelUnderTest, feeds: Values, found: Values, expected: NextState) -> Iterator[str]:
    manifest = tested.manifest
    for name, value in expected.scalars.items():
        if not np.isclose(found[manifest.state[name]], value, rtol=_TOLERANCE, atol=1e-6):
            yield name
    is_lamb = manifest.update["optimizer"] == "lamb"
    tolerance = _TOLERANCE_OF_NORMS if is_lamb or expected.shrink < 1 else _TOLERANCE
    for weight, port in manifest.applied.items():
        at = slice(None) if is_lamb else _sample(found[port])
        other = functools.cache(functools.partial(expected.of_weight, weight, at, 1 + _TOLERANCE))
        for names, wanted in expected.of_weight(weight, at).items():
            after = [found[manifest.state[name]] for name in names]
            before = [tested.fed_as_written(name, feeds) for name in names]
            got, was = (sum(_entries(x, found[port], at) for x in parts) for parts in (after, before))
            known = np.isfinite(wanted.astype(after[0].dtype))
            rounding = np.spacing(wanted.astype(after[0].dtype))[known] * (after[0].dtype.kind == "f")
            change = np.nan_to_num((wanted - was)[known], posinf=0, neginf=0)
            excess = norm((got - wanted)[known]) - tolerance * norm(change) - _ROUNDINGS * norm(rounding)
            # Where a gradient and its decay cancel, the quotient of Adam magnifies their rounding.
            if not (excess <= 0 or excess <= norm((other()[names] - wanted)[known])):
                yield names[0]


def _sample(gradient: Array) -> Entries:
    """Return the entries to compare.

    Most of an embedding's gradient is zero, so the rest is sampled apart.
    """
    if gradient.size <= 2 * _SAMPLE:
        return slice(None)
    random = np.random.default_rng(0)
    anywhere = random.integers(0, gradient.size, _SAMPLE)
    if np.count_nonzero(gradient.ravel()[anywhere]) > _SAMPLE // 2 or not gradient.any():
        return anywhere
    return np.concatenate([anywhere, random.choice(np.flatnonzero(gradient), _SAMPLE)])


def _entries(value: Array, gradient: Array, at: Entries) -> Array:
    entries = (
        np.broadcast_to(value, gradient.shape).reshape(-1)[at] if value.dtype.kind == "f" else value.ravel()
    )
    return np.asarray(entries, np.float64)
