"""Compares a training model's outputs with those of the model that it was compiled from."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.normalise.normal_form import to_normal_form
from onnx_autodiff.passes.quantized.twin import remove_rounding
from onnx_autodiff.runtime.check.outputs import differing
from onnx_autodiff.runtime.check.sensitivity import Unsteady, jittered
from onnx_autodiff.runtime.check.tape.instrumented import inline_calls, random_tensors, widen_float16
from onnx_autodiff.runtime.check.tape.values import Values
from onnx_autodiff.runtime.check.under_test import (
    Checked,
    ModelUnderTest,
    copy_of,
    open_graph,
    open_model,
    run_in_turn,
)
from onnx_autodiff.runtime.engine.ort import RunError, Session


class SourceModel:
    def __init__(self, model: Checked, tested: ModelUnderTest, scratch: Path) -> None:
        self._model, self._tested, self._scratch = model, tested, scratch
        self._last: Values = {}
        self._ahead: Values | None = None

    def run_ahead(self, feeds: Values) -> None:
        """Run for the next comparison, which must have these inputs, while no other session holds weights."""
        with contextlib.suppress(RunError):
            self._ahead = self._expected(feeds)

    def run(self, feeds: Values) -> Values:
        return run_in_turn([open_model(self._model, self._scratch)], feeds)

    def differences_from(self, other: SourceModel, feeds: Values) -> list[str] | None:
        """Return the outputs that `other` did not repeat when it last ran, or None if this does not run."""
        try:
            expected = self._expected(feeds)
        except RunError:
            return None
        random = random_tensors(copy_of(other._model).graph) if self._tested.is_random else set()
        return differing((name for name in expected if name not in random), other._last, expected)

    def changed_outputs(self, feeds: Values, outputs: Values, *, partial: bool = False) -> list[str] | None:
        """Return those of the source's outputs that `outputs` do not repeat, or None if it does not run.

        With `partial`, those that the tested model lacks are passed over. Raises Unsteady if it cannot tell.
        """
        try:
            self._last = fused = self._expected(feeds)
        except RunError:  # It may hold an operator that only the compiler makes runnable, such as Gradient.
            return None
        fused = {name: x for name, x in fused.items() if name in outputs or not partial}
        random = random_tensors(self._tested.graph)
        if not (changed := differing((name for name in fused if name not in random), outputs, fused)):
            return []
        # Fusions round differently, and a quantizer or an ArgMax magnifies that.
        if self._tested.is_quantized:
            plain = self._twin()
        else:
            plain = open_model(self._model, self._scratch, optimize=False)
            if not self._tested.rounds_on_purpose:
                outputs = self._tested.run_files(feeds, optimize=False)
        expected = run_in_turn([plain], feeds)
        if not (changed := differing(changed, outputs, expected)):
            return []
        moving = set(differing(changed, fused, expected))
        for moved in jittered(self._tested.in_written_types(feeds)):
            if moving.issuperset(changed):
                break
            moving.update(differing(changed, run_in_turn([plain], moved), expected))
        if steady := self._steady_under_weights([name for name in changed if name not in moving], feeds):
            return steady
        raise Unsteady(
            f"The source model is too unsteady to compare: its own output {quoted(changed)} moves when "
            "its numbers change in their last place. Try other inputs with --inputs."
        )

    def _expected(self, feeds: Values) -> Values:
        if (ahead := self._ahead) is not None:
            self._ahead = None
            return ahead
        return run_in_turn([self._twin()], feeds) if self._tested.is_quantized else self.run(feeds)

    def _twin(self) -> Session:
        model = copy_of(self._model)
        to_normal_form(model, Options())
        inline_calls(model)
        remove_rounding([model])
        widen_float16(model)
        return open_graph(model, self._scratch, optimize=False)

    def _steady_under_weights(self, names: Sequence[str], feeds: Values) -> list[str]:
        """Return the `names` that stay put when the weights are jittered, as there may be no float input.

        The source's weights cannot be fed, but those of the instrumented copy can.
        """
        tested, steady = self._tested, list(names)
        outputs = tested.run(feeds) if steady else {}
        weights = {port: tested.fed(port, feeds) for port in tested.movable}
        for moved in jittered(weights) if (known := [name for name in steady if name in outputs]) else ():
            moving = differing(known, tested.run(feeds | moved), outputs)
            steady = [name for name in steady if name not in moving]
        return steady
