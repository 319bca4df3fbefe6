"""The inputs that losses add to a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.shapes.facts import Facts, declare
from onnx_autodiff.compiler.shapes.sizes import name_of, unknown

_OUT_OF_RANGE = 2**31 - 1


def add_input(op: Builder, name: str, dtype: ir.DataType, shape: Sequence[Dim | str | None]) -> Expr:
    """Return a new input of the graph. A string or None stands for a size that is free."""
    # Every dynamic size counts as new, or the builder would fold the comparison of the shapes away.
    sizes = [
        n if isinstance(n, int) else unknown(name_of(op.size_of(n)) if isinstance(n, Expr) else n)
        for n in shape
    ]
    x = op.placeholder(name, Facts(dtype, tuple(sizes)))
    op.graph.inputs.append(declare(x.value, x.facts))
    if not any(isinstance(n, Expr) for n in shape):
        return x
    wanted = [n if isinstance(n, int | Expr) else x.shape[axis] for axis, n in enumerate(shape)]
    return require_shape(x, wanted)


def require_shape(x: Expr, shape: Sequence[Dim]) -> Expr:
    """Return `x` behind a run-time check of its shape. A wrong named size would otherwise broadcast."""
    op, wanted = x.op, x.op.pack(shape)
    with op.serving(f"{x.value.name}/has_the_wrong_shape"):
        # A size that differs becomes 0, and Reshape refuses to lose entries.
        checked = op.Reshape(x, wanted * op.Shape(x).equals(wanted).cast(INT64), allowzero=1)
        return op.Reshape(checked, wanted, allowzero=1)


def out_of_range_where(indices: Expr, wrong: Expr) -> Expr:
    """Return indices that fail at run time where `wrong`. A negative one would count from the end."""
    return indices.op.where(wrong, _OUT_OF_RANGE, indices)


class Targets:
    """Adds targets, and lists them for the manifest. Losses on one tensor share a target if they can."""

    def __init__(self, op: Builder) -> None:
        self._op = op
        # The input for each tensor, and what the losses expect of each input.
        self.names: dict[str, str] = {}
        self.expectations: dict[str, dict[str, Any]] = {}
        self._added: dict[tuple[Any, ...], tuple[Expr, dict[str, Any]]] = {}
        # The manifest's entry for the target that was asked for last.
        self.latest: dict[str, Any] = {}

    def note(self, entry: dict[str, Any]) -> None:
        """List a loss that has no target, under a name that no input has."""
        self.latest = self.expectations[self._op.context.names.fresh(entry["loss"])] = entry

    def get(
        self,
        owner: str,
        dtype: ir.DataType,
        shape: Sequence[Dim | None],
        entry: dict[str, Any],
        name: str | None,
    ) -> Expr:
        """Return the target of the tensor `owner`. With a `name`, it is another input that the loss needs."""
        key = (owner, name, dtype, tuple(entry["axes"]))
        if key not in self._added:
            target = add_input(self._op, name or f"{owner}_target", dtype, shape)
            port = self._op.graph.inputs[-1].name or ""
            self._added[key] = target, self.expectations.setdefault(port, {})
            if name is None:
                self.names.setdefault(owner, port)
        target, listed = self._added[key]
        listed.update(entry | listed)
        if name is None:
            self.latest = listed
        return target
