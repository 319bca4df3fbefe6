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
from onnx_autodiff.runtime.check.modes.rows import example_at, joined
from onnx_autodiff.runtime.check.outputs import differing
from onnx_autodiff.runtime.check.tape.instrumented import inline_calls, make_deterministic
from onnx_autodiff.runtime.check.tape.values import Values, is_finite
from onnx_autodiff.runtime.check.under_test import Checked, copy_of, open_graph, run_in_turn
from onnx_autodiff.runtime.engine.child_process import Progress
from onnx_autodiff.runtime.engine.ort import RunError, Session

_EXAMPLES = 3
_REFUSAL = "The examples of a batch affect each other, so --per-example would give other derivatives:"


@dataclass(frozen=True)
class MixingTest:
    """The forward model for a batch and for one example. `summed` outputs have no axis of examples."""

    whole: Checked
    single: Checked
    axes: Mapping[str, int]
    summed: Sequence[str]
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
        try:
            sessions = [open_graph(model, scratch, optimize=False) for model in (whole, single)]
            count, batch, outputs = self._first_batch(sessions[0], ports, self.fixed_batch or _EXAMPLES)
        except RunError as error:
            return f"the model did not run on a batch ({error})"
        try:
            rows = [run_in_turn(sessions[1:], example_at(batch, self.axes, i, count)) for i in range(count)]
        except RunError as error:
            raise AutodiffError(
                f"{_REFUSAL} a batch runs, and one of its examples does not ({error})."
            ) from error
        self._compare({name: y for name, y in outputs.items() if name not in random}, rows)
        return f"{quoted(random)} is random" if random else None

    def _first_batch(
        self, session: Session, ports: Sequence[ir.Value], count: int
    ) -> tuple[int, Values, Values]:
        names = [str(x.name) for x in ports]
        given = {name: x for name, x in (self.inputs or {}).items() if name in names}
        if len(given) == len(names):
            given = user.conform(given, ports, names)
            if (size := min(x.shape[self.axes[name]] for name, x in given.items() if name in self.axes)) > 1:
                return size, given, run_in_turn([session], given)
        found: tuple[int, Values, Values] | RunError | None = None
        for recipe in synthetic.recipes(ports):
            shapes = {
                name: tuple(count if axis == self.axes.get(name) else n for axis, n in enumerate(shape))
                for name, shape in recipe.shapes.items()
            }
            batch = synthetic.synthesise(ports, replace(recipe, shapes=shapes))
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
        names = [name for name in outputs if name in self.axes]
        try:
            changed = differing(names, joined(rows, {name: self.axes[name] for name in names}), outputs)
        except ValueError:
            changed = names
        if changed:
            raise AutodiffError(f"{_REFUSAL} in a batch, {quoted(changed)} is not what each gives alone.")
        for name in filter(outputs.__contains__, self.summed):
            alone = [row[name] for row in rows]
            total, mean = np.sum(alone, 0), np.mean(alone, 0)
            if all(differing([name], {name: np.asarray(x)}, outputs) for x in (total, mean)):
                raise AutodiffError(
                    f"{_REFUSAL} '{name}' is neither the sum nor the mean of what each gives alone. "
                    "Choose a tensor with a row for each example with --of."
                )
