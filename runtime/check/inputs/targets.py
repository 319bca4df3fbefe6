"""Synthetic targets that fit their predictions: labels in range, probabilities that add up to 1."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_autodiff.runtime.check.tape.values import Array, Values

Entry = Mapping[str, Any]
_LONGEST_SEQUENCE = 3


def synthesise(losses: Mapping[str, Entry], feeds: Values, predictions: Values) -> Values:
    """Return replacements for those of `feeds` that the manifest's `losses` describe."""
    random = np.random.default_rng(0)
    return {
        name: np.asarray(_target(entry, np.shape(predictions[entry["of"]]), random), feeds[name].dtype)
        for name, entry in losses.items()
        if name in feeds
    }


def batch_multiple(losses: Mapping[str, Entry]) -> int:
    """Return the number that must divide the size of a batch."""
    return math.lcm(*(entry.get("groups", 1) for entry in losses.values()))


def _target(entry: Entry, sizes: tuple[int, ...], random: np.random.Generator) -> Any:
    shape = [sizes[axis] for axis in entry["axes"] if axis is not None]
    match entry.get("holds"):
        case "classes":
            labels = random.integers(0, max(sizes[entry["axis"]], 1), shape)
            labels.flat[2::4] = entry["ignore_index"]
            return labels
        case "probabilities" | "log-probabilities" as holds:
            odds = random.uniform(0.1, 1, shape)
            probabilities = odds / odds.sum(entry["axes"].index(entry["axis"]), keepdims=True)
            return probabilities if holds == "probabilities" else np.log(probabilities)
        case "fractions":
            return random.random(shape)
        case "sequences":
            return _sequences(sizes, entry["blank"], random)
        case "lengths":
            return np.maximum(sizes[1] - np.arange(sizes[0]) % 2, 1)
    return random.standard_normal(shape)


def _sequences(sizes: tuple[int, ...], blank: int, random: np.random.Generator) -> Array:
    """Return padded rows of labels, short enough for a blank after each."""
    batch, frames, classes = sizes
    longest = min(max(frames // 3, 1), _LONGEST_SEQUENCE)
    labels = (blank + random.integers(1, max(classes, 2), (batch, longest))) % max(classes, 1)
    labels[1::2, -1] = -1
    return labels
