"""The loss for a run that names none. It is chosen only where the labels leave no doubt."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.head.head import describe_head
from onnx_autodiff.passes.objective.class_labels import declared_labels, unzipped
from onnx_autodiff.runtime.data.matching import Wording, label_key
from onnx_autodiff.runtime.data.stored import AnyArray


def default_loss(
    path: str,
    arrays: Mapping[str, AnyArray],
    model: ir.Model,
    options: Options,
    wording: Wording | None = None,
) -> str | None:
    """None if the model's only float output is a scalar, and so a loss already."""
    graph, new_head = model.graph, options.new_head
    if new_head and (options.head_pool or not describe_head(model).has_head):  # It will be added.
        return "mse" if new_head == 1 else "cross-entropy"
    # A ZipMap's input is seldom declared, and is always float.
    zipped = [scores for x in graph.outputs if (scores := unzipped(x)) is not x]
    outputs = [x for x in graph.outputs if unzipped(x) is x and _is_float(x) and x not in zipped] + zipped
    labelled = [x for x in outputs if f"{x.name}_target" in arrays] or outputs
    if len(labelled) != 1:
        names = quoted([str(x.name) for x in labelled]) or "none"
        raise UsageError(f"Say what to minimise, with --loss NAME,of=TENSOR. The float outputs: {names}.")
    output, target = labelled[0], f"{labelled[0].name}_target"
    key = target if target in arrays else label_key(path, arrays, [str(x.name) for x in graph.inputs])
    if key is None:
        if output.shape is not None and not output.shape.rank():
            return None
        held = quoted(list(arrays)) or "nothing"
        raise AutodiffError(
            f"The array '{target}' is missing from '{path}', which holds {held}. "
            "Save the targets under that name, or as 'labels'."
        )
    labels = arrays[key]
    declared = None if new_head or len(outputs) > 1 else declared_labels(graph)
    if labels.dtype.kind in "OSU" and not any(isinstance(label, str) for label in declared or ()):
        raise AutodiffError(
            f"'{key}' in '{path}' holds strings, and the model does not name its classes. Number them from 0 "
            "in the order of the model's outputs, or save real numbers."
        )
    if declared and labels.shape[1:] in ((), (1,)) and (output.shape is None or output.shape[-1] != 1):
        return "cross-entropy"
    sizes = [n if isinstance(n, int) else None for n in output.shape or (None, None)]
    name = _suited(labels, [*sizes[:-1], new_head] if new_head else sizes)
    if name is None and wording is not None:
        raise UsageError(
            f"{wording.titles[key]} runs from {np.min(labels):g} to {np.max(labels):g}, and '{output.name}' "
            f"is {output.shape}, which suits several losses. Add --loss mse for amounts, --loss "
            "bce-with-logits for yes or no and for probabilities, or --loss cross-entropy for classes."
        )
    if name is None:
        raise UsageError(
            f"'{key}' is {labels.dtype}{list(labels.shape)} and '{output.name}' is {output.shape}, which "
            "suits several losses. Name one, such as --loss cross-entropy, bce-with-logits or mse."
        )
    return name if len(outputs) == 1 else f"{name},of={output.name}"


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _suited(labels: AnyArray, sizes: list[int | None]) -> str | None:
    if labels.dtype.kind not in "biuf" or not labels.ndim or not labels.size:
        return None
    one_each = math.prod(labels.shape[1:]) == 1
    if len(sizes) == 2 and sizes[1] != 1 and one_each:
        return "cross-entropy" if labels.dtype.kind != "f" or sizes[1] else None
    alike = labels.ndim == len(sizes) or (one_each and sizes[1:] in ([], [1]))
    # Numbers from 0 to 1 could be probabilities.
    if labels.dtype.kind == "f" and alike and not (np.min(labels) >= 0 and np.max(labels) <= 1):
        return "mse"
    return None
