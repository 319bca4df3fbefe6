"""Tells from a tensor's values that it holds probabilities, where its graph does not show it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnx_autodiff.compiler.build.extract import extract
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import defined
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.runtime.engine.ort import RunError, Session

Entries = Mapping[str, Mapping[str, Any]]
_ROUNDING = 2e-3  # Of half precision.
# So many different logits seldom all lie between 0 and 1, spread over most of that range.
_MANY = 24


def correct_losses(compiled: Compiled, batch: Mapping[str, Array]) -> tuple[tuple[str, ...], list[str]]:
    """The losses, with `probabilities` added where `batch` shows them, and a warning for each change."""
    losses, warnings = list(compiled.options.loss), []
    for entry in compiled.manifest.losses.values():
        if entry.get("assumed_logits") and _shows_probabilities(compiled, entry, batch):
            for position in entry["assumed_logits"]:
                losses[position] += ",probabilities"
            warnings.append(
                f"The values of '{entry['of']}' are probabilities, so {entry['loss']} takes their logarithm. "
                "If they are logits after all, add probabilities=false to --loss."
            )
    return tuple(losses), warnings


def with_logits(compiled: Compiled) -> tuple[str, ...]:
    """The losses, with what they only assumed to be logits declared so."""
    assumed = {x for entry in compiled.manifest.losses.values() for x in entry.get("assumed_logits", ())}
    return tuple(x + ",probabilities=false" * (n in assumed) for n, x in enumerate(compiled.options.loss))


def misread_tensors(losses: Entries, predictions: Mapping[str, Array]) -> list[str]:
    """A message for each tensor that a loss takes for logits, although its values look like probabilities."""
    return [
        f"The values of '{entry['of']}' look like probabilities, which {entry['loss']} takes for logits. "
        "Add probabilities=true to --loss, or probabilities=false if they are logits."
        for entry in losses.values()
        if entry.get("assumed_logits")
        and _is_bounded(values := np.asarray(predictions[entry["of"]], float))
        and (_class_axes(values) or (len(np.unique(values)) >= _MANY and np.ptp(values) > 0.5))
    ]


def _shows_probabilities(compiled: Compiled, entry: Mapping[str, Any], batch: Mapping[str, Array]) -> bool:
    try:
        runs = _runs(compiled, entry["of"], batch)
        if not _is_bounded(first := next(runs)):
            return False
        axes = _class_axes(first)
        if not axes:  # Logits may start between 0 and 1 too, but other weights would take them out of it.
            others = [values for values in runs if np.isfinite(values).all()]
            return all(map(_is_bounded, others)) and any(np.abs(x - first).max() > 0.1 for x in others)
    except RunError:  # The training step explains what is wrong with the batch.
        return False
    if entry.get("axis", axes[0]) not in axes and len(np.unique(first)) > 2:
        raise AutodiffError(
            f"'{entry['of']}' holds probabilities that sum to one along axis {axes[-1]}, and {entry['loss']} "
            f"has its classes along axis {entry['axis']}. Add axis={axes[-1]} to --loss."
        )
    return True


def _runs(compiled: Compiled, name: str, batch: Mapping[str, Array]) -> Iterator[Array]:
    """The tensor's values with the model's weights, and then with the trained ones moved far in both ways."""
    (tensor,) = (value for value in defined(compiled.model.graph) if value.name == name)
    forward = extract(compiled.model, "forward", [], [tensor])
    session = Session(forward, threads=1, arena=False)
    yield np.asarray(session.run(batch)[name], float)
    stored = {x.name: compiled.model.graph.initializers[x.name].const_value for x in compiled.choice.wrt}
    weights = {name: x.numpy() for name, x in stored.items() if x is not None}
    for seed in range(3):
        for sign in 1, -1:
            random = np.random.default_rng(seed)
            moved = {
                key: _moved(w, sign * 2**seed * random.standard_normal(w.shape)) for key, w in weights.items()
            }
            yield np.asarray(session.run({**batch, **moved})[name], float)


def _moved(weight: Array, noise: Array) -> Array:
    spread = np.sqrt(np.mean(np.square(weight, dtype=float))) + 1 / np.sqrt(max(weight.shape, default=1))
    return np.asarray(weight + spread * noise, weight.dtype)


def _is_bounded(values: Array) -> bool:
    return bool(values.size and values.min() >= -_ROUNDING and values.max() <= 1 + _ROUNDING)


def _class_axes(values: Array) -> list[int]:
    """The axes along which the values sum to one. Constant values and a lone sum may do so by chance."""
    tolerance = _ROUNDING if values.size > max(values.shape, default=1) else 1e-5
    axes = [axis for axis, size in enumerate(values.shape) if size > 1 and np.ptp(values) > 0]
    return [axis for axis in axes if np.abs(values.sum(axis) - 1).max() <= tolerance]
