"""What a loss sees of the tensor that it judges, and what it gives back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.expr import Expr, widened
from onnx_autodiff.training.logits import last_activation, logits_before
from onnx_autodiff.training.targets import Targets, require_shape

# Divides in place of a count of 0.
LEAST_COUNT = 1e-12


@dataclass(frozen=True)
class Term:
    """One loss before its reduction. All of these are float scalars."""

    total: Expr
    # What the mean divides by.
    count: Expr
    # The number of right predictions, and of counted labels.
    accuracy: tuple[Expr, Expr] | None = None


@dataclass(frozen=True)
class Prediction:
    loss: str
    tensor: Expr
    targets: Targets
    # The model's tensors, by name.
    tensors: Mapping[str, ir.Value]
    # "mean" or "first" takes axis 1 away. The mask is nonzero at the tokens that count.
    pool: str | None = None
    mask: Expr | None = None

    @property
    def name(self) -> str:
        return self.tensor.value.name or ""

    @property
    def axes(self) -> list[int]:
        """The axes of the tensor that pooling leaves."""
        return [axis for axis in range(self.tensor.rank) if not (self.pool and axis == 1)]

    @property
    def activation(self) -> str | None:
        node = last_activation(self.tensor.value)
        return None if node is None else node.op_type

    def axis(self, axis: int) -> int:
        """`axis`, counted from the front."""
        if not -len(self.axes) <= axis < len(self.axes):
            raise AutodiffError(f"'{self.name}' is {self.tensor.facts}, which has no axis {axis}.")
        return axis % len(self.axes)

    def values(self) -> Expr:
        return self._pooled(widened(self.tensor))

    def logits(self, before: Collection[str], axis: int = -1) -> Expr:
        """The values, or what went into the tensor's activation if that is one of `before`."""
        node = last_activation(self.tensor.value)
        if node is None:
            return self.values()
        if node.op_type not in before:
            self.warn(f"'{self.name}' went through {node.op_type}, which {self.loss} does not expect")
            return self.values()
        self.warn(f"'{self.name}' went through {node.op_type}, so {self.loss} uses the logits before it")
        return self._pooled(logits_before(node, self.tensor, self.axes[axis] if self.axes else 0))

    def warn(self, message: str) -> None:
        self.tensor.op.context.warn(message)

    def target(self, **notes: Any) -> Expr:
        """A float input of the prediction's shape. `notes` go into the manifest."""
        return widened(self.input(self.tensor.dtype, list(range(len(self.axes))), **notes))

    def input(
        self, dtype: ir.DataType, axes: list[int | None], name: str | None = None, **notes: Any
    ) -> Expr:
        """An input with the sizes of these axes of the prediction, and a free size for None."""
        sources = [None if axis is None else self.axes[axis] for axis in axes]
        shape = [None if axis is None else self.tensor.op.size(self.tensor, axis) for axis in sources]
        entry = {"loss": self.loss, "of": self.name, "axes": sources} | notes
        return self.targets.get(dtype, shape, entry, name)

    def classes(self, axis: int) -> dict[str, Any]:
        """The manifest's notes on the classes along `axis`."""
        size = (self.tensor.facts.shape or ())[self.axes[axis]]
        return {"classes": size if isinstance(size, int) else None, "axis": self.axes[axis]}

    def _pooled(self, x: Expr) -> Expr:
        if self.pool is None:
            return x
        if self.mask is None:
            return x.mean(1) if self.pool == "mean" else x.take(0, axis=1)
        shares = require_shape(self.mask, x.shape[:2]).cast(ir.DataType.BOOL).cast(x.dtype)
        if self.pool == "first":
            shares = shares * x.op.CumSum(shares, 1).equals(1).cast(x.dtype)
        else:
            shares = shares / x.op.Max(shares.sum(1, keepdims=True), 1)
        return (x * shares.unsqueeze(range(2, x.rank))).sum(1)
