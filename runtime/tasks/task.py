"""What all tasks have in common."""

from __future__ import annotations

import abc
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.hub.data_record import DataRecord
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import Feeding, Options
from onnx_autodiff.passes.forward.batch_layout import BatchLayout, find_layout
from onnx_autodiff.runtime.checkpoints.history import Score
from onnx_autodiff.runtime.data.dataset import Dataset, ModelWithLoss
from onnx_autodiff.runtime.data.filling import Filler, required
from onnx_autodiff.runtime.tasks.published import Published
from onnx_autodiff.runtime.tasks.rates import Rates
from onnx_autodiff.runtime.tasks.teacher import PublishedTeacher

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Reading:
    """The flags that say how data becomes a model's inputs."""

    processor: str | None = None
    column: tuple[str, ...] = ()
    encoding: str | None = None
    max_length: int | None = None
    set: tuple[str, ...] = ()
    augment: tuple[str, ...] = ()


class Task(abc.ABC):
    """Reads one or more sources of data alike, and completes `options` with the head and loss they need.

    A task that `trains` may give the model a new head. One that only measures takes it as it is.
    """

    # "classify", "regress", "embed", "generate", "distil" (a teacher alone), "numbers" or "arrays".
    job: str
    filler: Filler
    # None leaves the optimizer's own defaults.
    rates: Rates | None = None
    # The names of the classes, or of the one score.
    labels: list[str] | None = None
    batch_size = DEFAULT_BATCH_SIZE
    # What the model remembers of the data that it was tuned on before.
    earlier = DataRecord()
    # The files of the first source's examples, if each has its own.
    example_files: Sequence[Path] = ()

    def __init__(
        self,
        model: Published,
        options: Options,
        reading: Reading,
        *,
        trains: bool,
        teacher: PublishedTeacher | None,
    ) -> None:
        self.teacher = teacher
        self.model, self.options, self.reading, self.trains = model, options, reading, trains
        # The data's files.
        self.files: list[Path] = []
        # Lines for the summary, by label.
        self.notes: dict[str, list[str]] = {}
        self.warnings: list[str] = []

    @abc.abstractmethod
    def datasets(self, consumer: ModelWithLoss, layout: BatchLayout) -> list[Dataset]:
        """Return each source, matched to the inputs of a model that was built with `options`."""

    def layout(self) -> BatchLayout:
        return find_layout(
            self.model.load(),
            replace(self.options, lora=None, adapter=None),
            self._shapes(),
            self.filler.meanings,
        )

    @property
    def inputs(self) -> list[Path]:
        """Every file that was read, none of which may be overwritten."""
        taught = self.teacher.files if self.teacher else ()
        return [*self.model.files, *self.model.companions.files, *taught, *self.files]

    @property
    def class_names(self) -> list[str] | None:
        """Those of the model's own head. A config.json beside a tuned file may still be its source's."""
        return self.earlier.labels or self.model.companions.labels

    @property
    def record(self) -> DataRecord | None:
        """What the tuned model is to remember."""
        if self.options.new_head is not None:
            return replace(self.earlier, labels=self.labels)
        is_named = self.labels is not None and len(self.labels) == len(self.class_names or ())
        return replace(self.earlier, labels=self.class_names) if is_named else self.earlier

    def recall(self, model: ir.Model) -> None:
        self.earlier = DataRecord.of(model, self.model.companions)

    def review_batches(self, examples: int, held_out: Dataset | None = None) -> None:  # noqa: B027
        """Refuse batches of so many `examples` if the loss means nothing on them."""

    def reported(self, score: Score) -> Score:
        """Return it without the accuracy of a job that has no classes."""
        return {name: x for name, x in score.items() if name != "accuracy" or x is not None}

    def feeding(self, layout: BatchLayout) -> Feeding:
        """Return what holds for every batch. Call it after `layout`."""
        is_plain = not (self.reading.augment or self.reading.set or layout.axes or layout.states)
        return replace(self.filler.feeding, is_repeatable=is_plain)

    def note_filled(self, data: Dataset) -> None:
        for meaning in dict.fromkeys(data.filled.values()):
            names = [name for name, found in data.filled.items() if found == meaning]
            self.note("Filled in", f"{quoted(names, 2)}: {meaning}")

    def note(self, label: str, line: str) -> None:
        self.notes.setdefault(label, []).append(line)

    def _shapes(self) -> Mapping[str, Sequence[int]]:
        return {}

    def _fill_all_but(self, given: Collection[str]) -> None:
        self.filler = Filler(self.model.ports, given, self.reading.set, self.model.head_size)

    def _zero_states(self, given: Collection[str], layout: BatchLayout) -> list[str]:
        """Return the recurrent states. Any other input that nothing feeds is an error."""
        unfed = [x for x in required(self.model.ports) if x not in (*given, *self.filler.meanings)]
        if missing := [name for name in unfed if name not in layout.states]:
            raise AutodiffError(
                f"The model also takes {quoted(missing)}, which does not follow from the data. "
                f"Give it a constant with --set {missing[0]}=VALUE, or save every input as arrays."
            )
        return unfed

    def _use_loss(self, name: str, **settings: str | None) -> None:
        """The task's loss, unless `--loss` names others. One of the same name gets the keys that it lacks."""
        losses = []
        for loss in self.options.loss or (name,):
            given, *keys = (re.split("=", part)[0].strip().lower() for part in loss.split(","))
            if given.replace("_", "-") == name:
                lacking = {key: value for key, value in settings.items() if value and key not in keys}
                loss = ",".join([loss, *(f"{key}={value}" for key, value in lacking.items())])
            losses.append(loss)
        if not self.options.loss:
            self.note("Loss", losses[0])
        self.options = replace(self.options, loss=tuple(losses))

    def _use_teacher_alone(self) -> None:
        if self.teacher is not None and self.options.new_head == len(self.teacher.labels):
            self.labels = self.teacher.labels
        if not self.options.loss:
            self.note("Loss", "the teacher's alone, since the data has no labels")

    def _targets(self, consumer: ModelWithLoss, **expected: object) -> list[str]:
        """Return the inputs that the losses added. Each must take what the task has for it."""
        for name in consumer.loss_inputs:
            entry = consumer.manifest.losses.get(name)
            if entry is None or not expected or any(entry.get(key) != x for key, x in expected.items()):
                raise UsageError(
                    f"--loss asks for '{name}' in a form that this data cannot give. "
                    "Leave --loss out, or save the inputs and targets as arrays."
                )
        return list(consumer.loss_inputs)
