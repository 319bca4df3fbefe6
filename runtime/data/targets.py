"""Fits an array of targets to what the manifest says of its loss: class labels, mask and kind of values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.shapes.facts import Array

Entry = Mapping[str, Any]
# Labels may have been rounded to two digits, or stored in half precision.
_TOLERANCE = 0.03
_SAMPLED_ENTRIES = 2**22


def class_indices(title: str, array: Array, loss: Entry) -> tuple[Array, list[str]]:
    """`array` with the model's own class labels replaced by their positions, and any warning."""
    if not (declared := loss.get("labels")) or array.dtype.kind not in "biufOSU":
        return array, []
    found, inverse = np.unique(array, return_inverse=True)
    labels = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in found.tolist()]
    positions = {loss["ignore_index"]: loss["ignore_index"]} | {x: i for i, x in enumerate(declared)}
    positions |= {str(label): position for label, position in positions.items()}
    if not (unknown := [label for label in labels if label not in positions]):
        return np.array([positions[label] for label in labels], np.int64)[inverse].reshape(array.shape), []
    finding = (
        f"{title} has the label {quoted([str(unknown[0])])}, "
        f"and the model's classes are {quoted(list(map(str, declared)))}."
    )
    if {*labels} <= {*range(len(declared)), loss["ignore_index"]}:
        return array, [f"{finding} So the labels are taken for positions in that list, from 0."]
    raise AutodiffError(f"{finding} Use those as labels.")


def counted_entries(loss: Entry, arrays: Mapping[str, Array], shape: tuple[int, ...]) -> Array:
    """A view of this shape that is 0 where the target may hold anything, because a mask leaves it out."""
    if "mask" not in loss:
        return np.broadcast_to(True, shape)
    if loss["mask"] not in arrays:  # The model computes it, so only a run can tell.
        return np.broadcast_to(False, shape)
    mask = arrays[loss["mask"]]
    sizes = dict(zip(loss["mask_axes"], mask.shape, strict=False))
    if any(size != 1 and axis not in loss["axes"] for axis, size in sizes.items()):  # The frames of ctc.
        mask = np.asarray(mask.any(tuple(i for i, axis in enumerate(loss["mask_axes"]) if axis != 0)))
    try:
        return np.broadcast_to(mask.reshape([sizes.get(axis, 1) for axis in loss["axes"]]), shape)
    except ValueError:
        raise AutodiffError(
            f"The mask '{loss['mask']}' has shape {list(arrays[loss['mask']].shape)}, and the target of "
            f"'{loss['of']}' {list(shape)}. Pad or crop them alike."
        ) from None


def target_doubts(title: str, array: Array, loss: Entry, arrays: Mapping[str, Array]) -> list[str]:
    """Warnings about targets that do not suit their loss, from a sample of rows. A sure fault is an error."""
    if not loss or not array.ndim or not array.size or ("mask" in loss and loss["mask"] not in arrays):
        return []
    counted = counted_entries(loss, arrays, array.shape)
    if not counted.any():
        return [f"The mask '{loss['mask']}' is 0 everywhere, so {loss['loss']} learns nothing."]
    if loss.get("holds") == "classes" and array.min() == array.max() == loss["ignore_index"]:
        return [f"{title} holds only the ignored label {array.min():g}, so {loss['loss']} learns nothing."]
    rows = slice(None, None, min(-(-array.size // _SAMPLED_ENTRIES), len(array)))
    sample = np.ma.masked_array(array[rows].astype(float), counted[rows] == 0)
    if loss.get("holds") in ("probabilities", "log-probabilities"):
        return _distribution_doubts(title, sample, loss)
    if loss.get("holds") == "vectors" and not sample.filled(0).any():
        return [f"{title} holds only zeros, which have no direction for {loss['loss']} to learn."]
    if loss.get("bounded") and np.abs(sample.filled(0) - 0.5).max() > 0.5 + _TOLERANCE:
        return [
            f"{title} runs from {sample.min():g} to {sample.max():g}, and '{loss['of']}' holds "
            "probabilities, which stay between 0 and 1. Scale the targets, or name another tensor with of=."
        ]
    return []


def _distribution_doubts(title: str, sample: np.ma.MaskedArray[Any, Any], loss: Entry) -> list[str]:
    if loss["axis"] not in loss["axes"]:
        return []
    axis = loss["axes"].index(loss["axis"])
    with np.errstate(over="ignore"):
        probabilities = np.exp(sample) if loss["holds"] == "log-probabilities" else sample
    if not (wrong := _wrong_sums(probabilities, axis)).size:
        return []
    if probabilities is not sample and not _wrong_sums(sample, axis).size:
        raise AutodiffError(f"{title} holds probabilities, not their logs. Take log_target out of --loss.")
    finding = (
        f"{title} does not sum to one along axis {axis}, where {loss['loss']} has its classes: "
        f"the probabilities that it gives add up to {wrong[0]:.3g} in one place."
    )
    for other in range(1, sample.ndim):
        if np.ma.allclose(probabilities.sum(other), 1, atol=_TOLERANCE):
            if loss.get("any_axis"):
                return []
            raise AutodiffError(f"{finding} It does along axis {other}, so add axis={other} to --loss.")
    return [f"{finding} Normalise it, or use bce-with-logits if several classes can hold at once."]


def _wrong_sums(probabilities: Array, axis: int) -> Array:
    sums = np.ma.compressed(probabilities.sum(axis))
    return np.asarray(sums[np.abs(sums - 1) > _TOLERANCE])
