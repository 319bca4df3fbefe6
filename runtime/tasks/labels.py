"""Labels as text, and the head that they need."""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import counted, did_you_mean, listing, near_names, quoted
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.head.head import HeadKind
from onnx_autodiff.runtime.tasks.task import Task

MAX_CLASSES = 100_000
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class Labels:
    """The labels of one source of data, at four bytes an example."""

    def __init__(self, source: str) -> None:
        self.source = source
        # Each label with the place where it first stands, in that order.
        self.first_places: dict[str, str] = {}
        self._numbers: dict[str, int] = {}
        self._codes = array("i")

    def extend(self, labels: Iterable[str], places: Iterable[object], noun: str = "row") -> None:
        for label, place in zip(labels, places, strict=True):
            if label not in self._numbers:
                self._numbers[label], self.first_places[label] = len(self._numbers), f"{noun} {place}"
            self._codes.append(self._numbers[label])
        if len(self._numbers) > MAX_CLASSES:
            raise AutodiffError(
                f"{self.source} has over {MAX_CLASSES:,} different labels, which is the limit. "
                "If they are measurements, give them the role score or target with --column."
            )

    def __len__(self) -> int:
        return len(self._codes)

    def indices(self, classes: Sequence[str]) -> Array:
        """Return each example's position in `classes`. An unknown label is an error that names it."""
        positions = {label: position for position, label in enumerate(classes)}
        for label, place in self.first_places.items():
            if label not in positions:
                same = [x for x in classes if x.casefold() == label.casefold()]
                raise AutodiffError(
                    f"The label {label!r} in {place} of {self.source} is none of the model's classes. "
                    + did_you_mean(same or near_names(label, classes), f"They are {quoted(classes)}.")
                )
        lookup = np.array([positions[label] for label in self._numbers], np.int32)
        return np.asarray(lookup[np.frombuffer(self._codes, np.int32)])


def settle_classes(task: Task, head: HeadKind, found: Labels) -> None:
    """Keep the model's head if its classes cover the labels, and otherwise ask for a new one."""
    known = _classes_of(task, head, found)
    is_covered = known is not None and found.first_places.keys() <= set(known)
    if not task.trains and known is None:
        raise AutodiffError("The model has no head that gives classes, so train it first: autodiff train.")
    if not task.trains or (is_covered and task.options.new_head is None):
        task.labels = known
        if task.model.companions.labels not in (None, task.class_names):
            task.note("Labels", f"{listing(known or ())}, as the model records. Its config.json has others")
        return
    task.labels = classes = sorted(found.first_places, key=_natural)
    if task.teacher is not None and set(classes) <= set(task.teacher.labels):
        task.labels = classes = task.teacher.labels  # The outputs are compared by position.
    is_named = any(text.lower().startswith("label=") for text in task.reading.column)
    if not is_named and all(map(_DECIMAL.fullmatch, classes)) and any(float(x) % 1 for x in classes):
        raise AutodiffError(
            f"The labels in {found.source} are numbers with fractions: {quoted(classes, 3)}. Say whether "
            "they are scores or classes, with --column score=NAME or --column label=NAME."
        )
    if len(classes) < 2:
        raise AutodiffError(
            f"Every example in {found.source} has the label {classes[0]!r}, so nothing is to be learnt."
        )
    if task.options.new_head not in (None, len(classes)):
        raise AutodiffError(
            f"--new-head asks for {task.options.new_head:,} classes, and {found.source} has "
            f"{len(classes):,}: {quoted(classes)}. Leave the flag out."
        )
    if task.options.new_head is None and (doubt := _doubt_about_replacing(head, known, found)):
        task.warnings.append(
            f"The model's trained head is replaced. {doubt} If a new head is meant, "
            f"say so with --new-head {len(classes)}."
        )
    ask_for_head(task, head, len(classes), f"for {len(classes):,} classes: {listing(classes)}")
    if known is not None and not is_covered:
        stranger = next(label for label in found.first_places if label not in known)
        task.note("Head", f"The model's own has no class {stranger!r}")
    task.warnings += _doubts(found)


def ask_for_head(task: Task, head: HeadKind, outputs: int, purpose: str) -> None:
    pool = task.options.head_pool
    if pool is None and head.per_token:
        pool = "last" if task.model.is_causal else "mean" if head.has_head else None
    task.options = replace(task.options, new_head=outputs, head_pool=pool)
    task.note("Head", f"A new head {purpose}")


def _classes_of(task: Task, head: HeadKind, found: Labels) -> list[str] | None:
    """Return the classes of a head that judges each example as a whole. Unnamed ones are numbers."""
    if not head.has_head or head.per_token:
        return None
    named = task.class_names
    size = head.size or len(named or ())
    if size < 2:
        return None
    if named is None or len(named) != size:
        return list(map(str, range(size)))
    are_placeholders = named == [f"LABEL_{index}" for index in range(size)]
    uses_them = not found.first_places.keys().isdisjoint(named)
    return list(map(str, range(size))) if are_placeholders and not uses_them else [x.strip() for x in named]


def _doubt_about_replacing(head: HeadKind, known: Sequence[str] | None, found: Labels) -> str | None:
    """Return a sign that the labels were meant for the model's own head, with the cure."""
    labels = list(found.first_places)
    if head.has_head and head.size == 1 and not head.per_token:
        are_numbers = all(map(_DECIMAL.fullmatch, labels))
        cure = "give their column as --column score=NAME" if are_numbers else "write them as numbers"
        return f"It gives one score, and {found.source} has labels. To keep it, {cure}."
    if known is None:
        return None
    if not any(map(_DECIMAL.fullmatch, known)) and set(labels) == set(map(str, range(len(known)))):
        return (
            f"{found.source} numbers its labels, and the model names as many classes: {quoted(known)}. "
            "To keep it, write those names in place of 0, 1 and so on."
        )
    folded = {label.casefold() for label in known}
    if sum(label.casefold() in folded for label in labels) > max(len(labels), len(known)) / 2:
        stranger = next(label for label in labels if label not in known)
        return (
            f"It has no class {stranger!r}, as in {found.first_places[stranger]} of {found.source}, but "
            f"the labels are much like its own. To keep it, use only those: {quoted(known)}."
        )
    return None


def _natural(label: str) -> tuple[bool, int, str]:
    """Whole numbers come first, by their value."""
    is_number = re.fullmatch(r"-?[0-9]{1,18}", label) is not None
    return not is_number, int(label) if is_number else 0, label


def _doubts(found: Labels) -> list[str]:
    spellings = defaultdict(list)
    for label in found.first_places:
        spellings[label.casefold()].append(label)
    doubts = [
        f"{found.source} has the labels {quoted(labels)}, which differ only in letter case. "
        "They are trained as different classes."
        for labels in spellings.values()
        if len(labels) > 1
    ][:1]
    if len(found) >= 20 and len(found.first_places) > len(found) / 2:
        doubts.append(
            f"{found.source} has {counted(len(found.first_places), 'label')} for "
            f"{counted(len(found), 'example')}. If they are no classes, name the right column with --column."
        )
    return doubts
