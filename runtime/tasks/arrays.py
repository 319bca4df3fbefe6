"""Arrays that are named after a model's inputs and targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.hub.data_record import DataRecord
from onnx_autodiff.compiler.messages import near_names
from onnx_autodiff.compiler.options import Feeding
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.runtime.checkpoints.history import Score
from onnx_autodiff.runtime.data.dataset import Dataset, ModelWithLoss
from onnx_autodiff.runtime.data.default_loss import default_loss
from onnx_autodiff.runtime.data.filling import MASK, required
from onnx_autodiff.runtime.data.matching import Wording, has_targets, match_data
from onnx_autodiff.runtime.data.stored import AnyArray
from onnx_autodiff.runtime.tasks.task import Task

# A spare array with such a name is a slip, and its input is not filled in.
_NEARLY_THE_SAME = 0.85


@dataclass(frozen=True)
class NamedArrays:
    name: str
    arrays: Mapping[str, AnyArray]
    files: Sequence[Path] = ()
    wording: Wording | None = None


class ArrayTask(Task):
    job = "arrays"

    def read(self, sources: Sequence[NamedArrays], model: ir.Model) -> None:
        self._sources, first = sources, sources[0]
        self.files = [file for source in sources for file in source.files]
        self.options = self.model.with_ties(self.options, for_text=False)
        spare = [key for key in first.arrays if key not in self.model.ports]
        misspelt = [x for x in required(self.model.ports) if near_names(x, spare, cutoff=_NEARLY_THE_SAME)]
        self._fill_all_but([*first.arrays, *misspelt])
        self.warnings += [
            f"'{first.name}' has no '{name}', so every token counts. If the examples are padded, add it."
            for name, meaning in self.filler.meanings.items()
            if MASK.fullmatch(name) and meaning == "ones"
        ]
        if self.options.teacher and not has_targets(first.arrays, self.model.ports):
            self._use_teacher_alone()
        elif not (self.options.loss or self.options.of):
            loss = default_loss(first.name, first.arrays, model, self.options, first.wording)
            self.note("Loss", f"{loss}, which the labels imply" if loss else "the model's scalar output")
            self.options = replace(self.options, loss=(loss,) if loss else ())

    def datasets(self, consumer: ModelWithLoss, layout: BatchLayout) -> list[Dataset]:
        if any(entry["loss"] == "contrastive" for entry in consumer.manifest.losses.values()):
            raise UsageError(
                "--loss contrastive needs its batches in order, anchors before positives, and arrays are "
                "shuffled. Give a table with the columns anchor and positive, or use Trainer."
            )
        return [match_data(x.name, x.arrays, consumer, layout, self.filler, x.wording) for x in self._sources]

    def feeding(self, layout: BatchLayout) -> Feeding:
        """Rows of integers are taken for tokens. That decides only what is recomputed."""
        fed = [x for name, x in self._sources[0].arrays.items() if name in self.model.ports]
        widths = [x.shape[1] for x in fed if len(x.shape) == 2 and x.dtype.kind in "iu"]
        return replace(super().feeding(layout), longest=max(widths, default=0))

    @property
    def record(self) -> DataRecord | None:
        """Arrays name no classes and no columns."""
        return None if self.job == "arrays" else super().record

    def reported(self, score: Score) -> Score:
        """For arrays, `accuracy` is a released key."""
        return score if self.job == "arrays" else super().reported(score)

    def _shapes(self) -> Mapping[str, Sequence[int]]:
        return {name: array.shape for name, array in self._sources[0].arrays.items()}
