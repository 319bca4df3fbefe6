"""A table of numbers, whose columns feed one input in the file's order. The rest is as for arrays."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.data_record import DataRecord
from onnx_autodiff.compiler.messages import counted, listing, quoted
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.head.head import HeadKind, describe_head
from onnx_autodiff.passes.objective.class_labels import declared_labels
from onnx_autodiff.runtime.data.filling import required
from onnx_autodiff.runtime.data.matching import Wording
from onnx_autodiff.runtime.tables.decimals import is_words
from onnx_autodiff.runtime.tables.roles import Roles
from onnx_autodiff.runtime.tables.synonyms import is_index
from onnx_autodiff.runtime.tables.table import Table
from onnx_autodiff.runtime.tasks.arrays import ArrayTask, NamedArrays
from onnx_autodiff.runtime.tasks.labels import Labels, settle_classes

# Labels that say by themselves which of them a single output stands for.
_NO_AND_YES = (("no", "yes"), ("n", "y"), ("negative", "positive"), ("neg", "pos"))


class NumberTask(ArrayTask):
    def read_tables(self, sources: Sequence[tuple[Table, Roles]], model: ir.Model) -> None:
        first, roles = sources[0]
        port = self._input(first, roles)
        self.note("Columns", f"{listing(roles.features)} feed '{port.name}', in that order")
        for table, other in sources[1:]:
            if _folded(other.features) != _folded(roles.features):
                raise AutodiffError(
                    f"{table.name} has the columns {quoted(other.features)}, and {first.name} "
                    f"{quoted(roles.features)}. Give both the same ones, in the same order."
                )
        self._features = list(roles.features)
        if (earlier := self.earlier.features) and _folded(earlier) != _folded(roles.features):
            self.warnings.append(_about_other_columns(first, roles.features, earlier))
        targets = self._targets_of(sources, model) if roles.columns else [None] * len(sources)
        if not roles.columns and (spare := [x for x in roles.unused if not is_index(x)]):
            self.warnings.append(
                f"{first.name} is read as having no labels. If '{spare[0]}' holds them, "
                "name it with --column label=NAME."
            )
        self.read([_as_arrays(*x, port, y) for x, y in zip(sources, targets, strict=True)], model)
        self.job = "numbers"

    @property
    def record(self) -> DataRecord:
        return replace(super().record or DataRecord(), features=self._features)

    def _input(self, table: Table, roles: Roles) -> ir.Value:
        constants = [text.rpartition("=")[0] for text in self.reading.set]
        ports = [port for name, port in required(self.model.ports).items() if name not in constants]
        if len(ports) != 1:
            names = quoted(x.name for x in ports) or "none"
            raise AutodiffError(
                f"A table of numbers feeds one input, and the model has {names}. "
                "Give the others constants with --set INPUT=VALUE, or save every input as arrays."
            )
        sizes = _example_shape(ports[0])
        if -1 not in sizes and math.prod(sizes) != len(roles.features):
            beside = " beside its label" if roles.columns else ""
            raise AutodiffError(
                f"'{ports[0].name}' takes {counted(math.prod(sizes), 'number')}, and {table.name} has "
                f"{len(roles.features):,}{beside}: {quoted(roles.features)}. Add or remove columns."
            )
        return ports[0]

    def _targets_of(self, sources: Sequence[tuple[Table, Roles]], model: ir.Model) -> list[Array]:
        """Numbers stay numbers, unless they are the names of the model's classes. Other labels are text."""
        columns = [(table, _target_column(roles)) for table, roles in sources]
        head = describe_head(model)
        if head.size != 1 or self.options.new_head not in (None, 1):
            found = [_labels(*column) for column in columns] if _may_be_names(self, *columns[0]) else []
            if found and any(isinstance(label, str) for label in declared_labels(model.graph)):
                return [np.array(names := list(x.first_places))[x.indices(names)] for x in found]
            if found:
                settle_classes(self, head, found[0])
                return [labels.indices(self.labels or ()) for labels in found]
        elif _holds_only_words(*columns[0]):
            return self._words_for_one_output([_labels(*column) for column in columns], head, model)
        return [
            np.concatenate([x.floats([column])[:, 0] for x in table.rows([column])])
            for table, column in columns
        ]

    def _words_for_one_output(self, found: Sequence[Labels], head: HeadKind, model: ir.Model) -> list[Array]:
        """Yes and no are 1 and 0. Other classes need an output each, since their order would be a guess."""
        classes = list(found[0].first_places)
        if pair := next((x for x in _NO_AND_YES if set(_folded(classes)) <= set(x)), None):
            self.note("Labels", f"'{pair[0]}' is 0, and '{pair[1]}' is 1")
            words = [*pair, *(x for labels in found for x in labels.first_places if x.casefold() in pair)]
            values = np.array([word.casefold() == pair[1] for word in words], float)
            return [values[labels.indices(words)] for labels in found]
        if not self.trains or self.options.loss or self.options.new_head or declared_labels(model.graph):
            raise AutodiffError(
                f"The model gives one number, and {found[0].source} has the labels {quoted(classes)}. "
                "Write them as numbers, such as 0 and 1, or as no and yes; or train an output for each "
                f"class, with --new-head {max(len(classes), 2)} and no --loss."
            )
        settle_classes(self, head, found[0])
        return [labels.indices(self.labels or ()) for labels in found]


def _folded(names: Sequence[str]) -> list[str]:
    return [name.casefold() for name in names]


def _about_other_columns(table: Table, features: Sequence[str], earlier: Sequence[str]) -> str:
    place, (ours, theirs) = next(
        (place, pair)
        for place, pair in enumerate(zip_longest(features, earlier, fillvalue=""), 1)
        if pair[0].casefold() != pair[1].casefold()
    )
    return (
        f"The model was tuned on the columns {quoted(earlier)}, and number {place} in {table.name} is "
        f"'{ours}', not '{theirs}'. Columns are fed in the file's order, so put them in the model's."
    )


def _as_arrays(table: Table, roles: Roles, port: ir.Value, targets: Array | None) -> NamedArrays:
    features, rows = _features(table, roles, port)
    arrays, titles = {str(port.name): features}, {str(port.name): f"The table {table.name}"}
    if targets is not None:
        arrays["labels"], titles["labels"] = targets, f"The column '{_target_column(roles)}' of {table.name}"
    return NamedArrays(table.name.strip("'"), arrays, table.files, Wording(titles, rows))


def _holds_only_words(table: Table, column: str) -> bool:
    return all(is_words(label) for chunk in table.rows([column]) for label in chunk.labels(column))


def _target_column(roles: Roles) -> str:
    return roles.columns.get("label") or roles.columns["target"]


def _may_be_names(task: NumberTask, table: Table, column: str) -> bool:
    known = set(task.class_names or ())
    labels = (label for chunk in table.rows([column]) for label in chunk.labels(column))
    return any(label in known or not _is_number(label) for label in labels)


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text.replace(",", ".")))
    except ValueError:
        return False


def _labels(table: Table, column: str) -> Labels:
    labels = Labels(table.name)
    for chunk in table.rows([column]):
        labels.extend(chunk.labels(column), chunk.numbers)
    return labels


def _example_shape(port: ir.Value) -> list[int]:
    return [-1] if port.shape is None else [n if isinstance(n, int) and n > 0 else -1 for n in port.shape[1:]]


def _features(table: Table, roles: Roles, port: ir.Value) -> tuple[Array, Sequence[int]]:
    """Return the examples, and the row of each."""
    # The input's own type halves the memory. What does not fit it is kept wide, for the match to name.
    narrow = np.float32 if port.dtype == ir.DataType.FLOAT else np.float64
    parts, rows = [], array("q")
    for chunk in table.rows(roles.features):
        part = chunk.floats(roles.features)
        parts.append(part.astype(narrow) if np.abs(part).max() <= np.finfo(narrow).max else part)
        rows.extend(chunk.numbers)
    values = np.concatenate(parts)
    try:
        return values.reshape(len(values), *_example_shape(port)), rows
    except ValueError:
        raise AutodiffError(
            f"The {counted(values.shape[1], 'column')} of {table.name} do not make the shape {port.shape} of "
            f"'{port.name}'. Save the data as arrays."
        ) from None
