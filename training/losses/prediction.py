"""What a loss sees of the tensor that it judges, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Expr, widened
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.training.losses.masks import Mask
from onnx_autodiff.training.losses.pooling import pooled
from onnx_autodiff.training.losses.targets import Targets
from onnx_autodiff.training.probabilities.forms import Formula, Probabilities

# Divides in place of a count of 0.
LEAST_COUNT = 1e-12


@dataclass(frozen=True)
class LabelledSum:
    """`total` is the sum of `weights * picked`, which takes one log-probability from the last axis."""

    total: ir.Value
    weights: ir.Value
    picked: ir.Value


@dataclass(frozen=True)
class Term:
    """One loss before its reduction. Apart from `entries` and `scores`, these are float scalars."""

    total: Expr
    # Builds what that is the sum of, in the shape that PyTorch gives for `reduction=none`.
    entries: Callable[[], Expr]
    # What the mean divides by.
    count: Expr
    # What was judged in the end: log-probabilities, values or similarities.
    scores: Expr
    # The number of right predictions, and of counted labels.
    accuracy: tuple[Expr, Expr] | None = None
    labelled: LabelledSum | None = None


@dataclass(frozen=True)
class Prediction:
    loss: str
    name: str
    # The tensor of that name, or a view of it where its rank varies.
    tensor: Expr
    targets: Targets
    # The model's tensors, by name.
    tensors: Mapping[str, ir.Value]
    # None where the tensor is not known to hold probabilities or their logarithms.
    probabilities: Probabilities | None = None
    # "mean", "first" or "last" takes axis 1 away.
    pool: str | None = None
    # The tokens to pool or, without pooling, the positions to judge.
    mask: Mask | None = None

    @property
    def axes(self) -> list[int]:
        """The axes of the tensor that pooling leaves."""
        return [axis for axis in range(self.tensor.rank) if not (self.pool and axis == 1)]

    @property
    def kept(self) -> Expr | None:
        """Where the loss counts, as booleans of the tensor's rank."""
        return None if self.mask is None or self.pool else self.mask.kept

    def axis(self, axis: int) -> int:
        """Return `axis`, counted from the front."""
        if not -len(self.axes) <= axis < len(self.axes):
            raise AutodiffError(f"'{self.name}' is {self.tensor.facts}, which has no axis {axis}.")
        return axis % len(self.axes)

    def examples(self, dtype: ir.DataType) -> Expr:
        """Return how many examples have a position that counts."""
        batch = self.tensor.shape[0]
        if self.kept is None:
            return self.tensor.op.tensor(batch, dtype)
        rows = self.kept.cast(INT64).sum(range(1, self.kept.rank)) > 0
        return rows.expand([batch]).cast(dtype).sum()

    def values(self) -> Expr:
        return self._pooled(widened(self.tensor))

    def logits(self) -> Expr:
        """Return the log-odds of each entry."""
        if (found := self.probabilities) is None:
            return self.values()
        self._announce(found)
        return self._pooled(self._built(found.logit))

    def log_probabilities(self, axis: int | None, advice: str) -> Expr:
        """Return them without normalising again. Any classes that the graph shows must lie along `axis`."""
        if (found := self.probabilities) is None:
            self.warn(
                f"{self.loss} takes log-probabilities, and '{self.name}' does not come from a LogSoftmax. "
                f"{advice} if it holds logits"
            )
            return self.values()
        if axis is not None:
            self._require_classes(found, axis)
        if found.is_logarithm and found.origin == "LogSoftmax" and not found.is_partial:
            return self.values()
        if self.pool and axis is not None:
            return self.log_softmax(axis)
        self._announce(found)
        return self._pooled(self._built(found.log))

    def log_softmax(self, axis: int) -> Expr:
        """Return log-probabilities that sum to one along `axis`."""
        op, found = self.tensor.op, self.probabilities
        if found is None:
            # A masked row may be NaN or all -inf, and its gradient would then be NaN.
            masks_rows = self.kept is not None and self.kept.shape[axis] == 1
            return op.LogSoftmax(self.masked(self.values()) if masks_rows else self.values(), axis=axis)
        self._require_classes(found, axis)
        self._announce(found)
        if not found.is_categorical and self.classes(axis)["classes"] != 2:
            self.warn(
                f"'{self.name}' went through {found.origin}, which {self.loss} does not expect, so it "
                "divides the probabilities by their sum. bce-with-logits judges each class by itself"
            )
        log_p = self._pooled(self._built(found.log))
        return log_p if found.is_normalised and not self.pool else op.LogSoftmax(log_p, axis=axis)

    def masked(self, x: Expr) -> Expr:
        """Return `x` with 0 where the loss does not count, whatever was there."""
        return x if self.kept is None else x.op.where(self.kept, x, 0).shaped_as(x)

    def warn(self, message: str) -> None:
        self.tensor.op.context.warn(message)

    def target(self, **notes: Any) -> Expr:
        """Return a float input of the prediction's shape. `notes` go into the manifest."""
        return self.masked(widened(self.input(self.tensor.dtype, list(range(len(self.axes))), **notes)))

    def input(
        self, dtype: ir.DataType, axes: list[int | None], name: str | None = None, **notes: Any
    ) -> Expr:
        """Return an input with the sizes of these axes of the prediction, and a free size for None."""
        sources = [None if axis is None else self.axes[axis] for axis in axes]
        shape = [None if axis is None else self.tensor.op.size(self.tensor, axis) for axis in sources]
        entry = {"loss": self.loss, "of": self.tensor.value.name, "axes": sources} | notes
        if self.mask is not None and not self.pool:
            entry |= {"mask": self.mask.name, "mask_axes": self.mask.axes}
        return self.targets.get(self.name, dtype, shape, entry, name)

    def classes(self, axis: int) -> dict[str, Any]:
        """Return the manifest's notes on the classes along `axis`."""
        size = (self.tensor.facts.shape or ())[self.axes[axis]]
        return {"classes": size if isinstance(size, int) else None, "axis": self.axes[axis]}

    def _built(self, formula: Formula) -> Expr:
        return formula(self.tensor.op).reshape_as(self.tensor)

    def _announce(self, found: Probabilities) -> None:
        subject = f"Part of '{self.name}'" if found.is_partial else f"'{self.name}'"
        if found.has_logits:
            self.warn(f"{subject} went through {found.origin}, so {self.loss} uses the logits before it")
        elif not found.is_logarithm:
            self.warn(
                f"{subject} holds probabilities, not logits, so {self.loss} takes their logarithm, "
                f"which levels off below {found.least:.0e}"
            )

    def _require_classes(self, found: Probabilities, axis: int) -> None:
        if found.axis is not None and (own := found.axis % self.tensor.rank) != self.axes[axis]:
            raise AutodiffError(
                f"'{self.name}' went through {found.origin} with its classes along axis {own}, "
                f"and the loss has them along axis {self.axes[axis]}. Add axis={own}."
            )

    def _pooled(self, x: Expr) -> Expr:
        kept = None if self.mask is None else self.mask.kept
        return x if self.pool is None else pooled(x, kept, self.pool)
