"""Whether the examples of a batch affect each other: a batch must give what its examples give alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.passes.quantized.twin import has_rounding, remove_rounding
from onnx_autodiff.runtime.check.inputs import synthetic, user
from onnx_autodiff.runtime.check.modes.rows import EXAMPLES, example_at, joined
from onnx_autodiff.runtime.check.outputs import differing
from onnx_autodiff.runtime.check.tape.instrumented import inline_calls, make_deterministic
from onnx_autodiff.runtime.check.tape.values import Values, is_finite, is_float, noise
from onnx_autodiff.runtime.check.under_test import Checked, copy_of, open_graph, run_in_turn
from onnx_autodiff.runtime.engine.child_process import Progress
from onnx_autodiff.runtime.engine.ort import RunError, Session

_GATE = 0.1
_REFUSAL = "The examples of a batch affect each other, so --per-example would give other derivatives:"


@dataclass(frozen=True)
class MixingTest:
    """The forward model for a batch and for one example. The fields are those of `Examples`."""

    whole: Checked
    single: Checked
    axes: Mapping[str, int]
    summed: Sequence[str]
    terms: Sequence[str]
    fixed_batch: int | None
    inputs: Values | None

    def __call__(self, scratch: Path, _: Progress) -> str | None:
        """Raise if they do. Return the reason if that cannot be told."""
        whole, single = copy_of(self.whole), copy_of(self.single)
        ports = [x for x in whole.graph.inputs if not x.is_initializer()]
        if self.fixed_batch == 1:
            return None
        random = set()
        for model in whole, single:
            inline_calls(model)
            random |= make_deterministic(model)
            if has_rounding(model):  # A dynamic quantizer's scale is no more than a rounding.
                remove_rounding([model])
        weights = _without_zeros(whole)
        try:
            sessions = [open_graph(model, scratch, optimize=False) for model in (whole, single)]
            count, batch, outputs = self._first_batch(sessions[0], ports, weights)
        except RunError as error:
            return f"the model did not run on a batch ({error})"
        try:
            rows = [run_in_turn(sessions[1:], example_at(batch, self.axes, i, count)) for i in range(count)]
        except RunError as error:
            if self.fixed_batch:
                raise AutodiffError(
                    f"--per-example computes each example alone, and the model only runs batches of "
                    f"{self.fixed_batch} ({error}). Export it with a dynamic batch axis."
                ) from error
            raise AutodiffError(
                f"{_REFUSAL} a batch runs, and one of its examples does not ({error})."
            ) from error
        self._compare({name: y for name, y in outputs.items() if name not in random}, rows)
        return f"{quoted(random)} is random" if random else None

    def _first_batch(
        self, session: Session, ports: Sequence[ir.Value], weights: Values
    ) -> tuple[int, Values, Values]:
        names, count = [str(x.name) for x in ports], self.fixed_batch or EXAMPLES
        given = {name: x for name, x in (self.inputs or {}).items() if name in names}
        if len(given) == len(names):
            given = user.conform(given, ports, names) | weights
            if (size := min(x.shape[self.axes[name]] for name, x in given.items() if name in self.axes)) > 1:
                return size, given, run_in_turn([session], given)
        found: tuple[int, Values, Values] | RunError | None = None
        for recipe in synthetic.recipes(ports):
            shapes = {
                name: tuple(count if axis == self.axes.get(name) else n for axis, n in enumerate(shape))
                for name, shape in recipe.shapes.items()
            }
            batch = synthetic.synthesise(ports, replace(recipe, shapes=shapes)) | weights
            try:
                found = count, batch, run_in_turn([session], batch)
            except RunError as error:
                found = found or error
                continue
            if all(map(is_finite, found[2].values())):
                break
        assert found is not None
        if isinstance(found, RunError):
            raise found
        return found

    def _compare(self, outputs: Values, rows: Sequence[Values]) -> None:
        changed = [name for name in outputs if name in self.axes and self._differs(name, outputs, rows)]
        if results := [name for name in changed if name not in self.terms]:
            raise AutodiffError(f"{_REFUSAL} in a batch, {quoted(results)} is not what each gives alone.")
        for name in filter(outputs.__contains__, self.summed):
            parts, whole = np.array([row[name] for row in rows]), outputs[name]
            candidates = [parts.sum(0), parts.mean(0)]
            if not changed:  # A mean over tokens weighs each example by their number.
                candidates.append(np.clip(whole, np.fmin.reduce(parts), np.fmax.reduce(parts)))
            if all(differing([name], {name: np.asarray(x)}, outputs) for x in candidates):
                raise AutodiffError(
                    f"{_REFUSAL} '{name}' is neither the sum nor a mean of what each gives alone. "
                    "Choose a tensor with a row for each example with --of."
                )

    def _differs(self, name: str, outputs: Values, rows: Sequence[Values]) -> bool:
        try:
            return bool(differing([name], joined(rows, {name: self.axes[name]}), outputs))
        except ValueError:
            return True


def _without_zeros(model: ir.Model) -> Values:
    """Return the trained weights that hold zeros, with other values there. A closed gate hides mixing."""
    random, found = np.random.default_rng(0), {}
    for port in model.graph.inputs:
        if port.const_value is not None and is_float(x := port.const_value.numpy()) and not x.all():
            found[str(port.name)] = np.where(x == 0, _GATE * noise(random, x), x).astype(x.dtype)
    return found
