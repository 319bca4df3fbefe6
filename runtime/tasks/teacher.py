"""What a teacher's files say. It gets the model's tokens, and its classes are compared by position."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.companions import Companions
from onnx_autodiff.compiler.hub.data_record import DataRecord
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.passes.objective.teacher import Teacher
from onnx_autodiff.runtime.prepare.tokenizer import Tokenizer
from onnx_autodiff.runtime.tasks.published import Published


@dataclass(frozen=True)
class PublishedTeacher:
    companions: Companions
    files: Sequence[Path]
    labels: list[str]

    @classmethod
    def open(cls, settings: str, *, quiet: bool) -> PublishedTeacher:
        teacher, model = Published.open(Teacher.parse(settings).model, None, quiet=quiet)
        companions = teacher.companions
        labels = DataRecord.of(model, companions).labels or companions.labels or []
        return cls(companions, [*teacher.files, *companions.files], [label.strip() for label in labels])

    def require_same_order(self, classes: Sequence[str]) -> None:
        ours, theirs = ([name.strip().casefold() for name in names] for names in (classes, self.labels))
        if ours != theirs and sorted(ours) == sorted(theirs):
            raise AutodiffError(
                f"The model's classes are {quoted(classes)}, and the teacher has them as "
                f"{quoted(self.labels)}. Train a head in the teacher's order, with --new-head {len(ours)} "
                "and its spelling of any labels."
            )

    def require_same_tokens(self, tokenizer: Tokenizer, ids: Iterable[int]) -> None:
        if self.companions.path("tokenizer.json") is None:
            return
        own = Tokenizer(self.companions)
        for number in ids:
            if (ours := tokenizer.token(number)) != (theirs := own.token(number)):
                raise AutodiffError(
                    f"The teacher is fed the model's tokens, and has another tokenizer: token {number:,} is "
                    f"{ours!r} to the model and {theirs!r} to it. Use a teacher of the model's family."
                )
