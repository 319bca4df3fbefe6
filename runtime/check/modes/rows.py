"""Takes examples out of a batch, and puts them together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.check.tape.values import Values

# How many the check runs together.
EXAMPLES = 3


def example_at(batch: Values, axes: Mapping[str, int], index: int, count: int) -> Values:
    """Return one of `count` examples. What has no axis for them is shared."""
    if uneven := [name for name in batch if name in axes and batch[name].shape[axes[name]] % count]:
        raise AutodiffError(f"The inputs hold {count} examples, and '{uneven[0]}' has another number.")
    return {name: np.split(x, count, axes[name])[index] if name in axes else x for name, x in batch.items()}


def joined(examples: Sequence[Values], axes: Mapping[str, int], like: Values | None = None) -> Values:
    """Return the batch. With `like`, a tensor that gains the axis is stacked, and takes its shape there."""
    batch = dict(examples[0])
    for name in filter(axes.__contains__, batch):
        parts = [example[name] for example in examples]
        if axes[name] or like is None:
            batch[name] = np.concatenate(parts, axes[name])
        else:
            stack = np.stack(parts)
            batch[name] = stack.reshape(like[name].shape) if stack.size == like[name].size else stack
    return batch
