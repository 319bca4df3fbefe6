"""A table of numbers, whose columns feed one input in the file's order. The rest is as for arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import counted, listing, quoted
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.head.head import describe_head
from onnx_autodiff.passes.objective.class_labels import declared_labels
from onnx_autodiff.runtime.data.filling import required
from onnx_autodiff.runtime.tables.roles import Roles
from onnx_autodiff.runtime.tables.table import Table
from onnx_autodiff.runtime.tasks.arrays import ArrayTask, NamedArrays
from onnx_autodiff.runtime.tasks.labels import Labels, settle_classes


class NumberTask(ArrayTask):
    def read_tables(self, sources: Sequence[tuple[Table, Roles]], model: ir.Model) -> None:
        first, roles = sources[0]
        port = self._input(first, roles)
        self.note("Columns", f"{listing(roles.features)} feed '{port.name}', in that order")
        for table, other in sources[1:]:
            if [x.casefold() for x in other.features] != [x.casefold() for x in roles.features]:
                raise AutodiffError(
                    f"{table.name} has the columns {quoted(other.features)}, and {first.name} "
                    f"{quoted(roles.features)}. Give both the same ones, in the same order."
                )
        targets = self._targets_of(sources, model)
        arrays = [
            NamedArrays(
                table.name.strip("'"), {str(port.name): _features(table, x, port), "labels": y}, table.files
            )
            for (table, x), y in zip(sources, targets, strict=True)
        ]
        self.read(arrays, model)
        self.job = "numbers"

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
            raise AutodiffError(
                f"'{ports[0].name}' takes {counted(math.prod(sizes), 'number')}, and {table.name} has "
                f"{len(roles.features):,} beside its label: {quoted(roles.features)}. Add or remove columns."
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
        return [
            np.concatenate([x.floats([column])[:, 0] for x in table.rows([column])])
            for table, column in columns
        ]


def _target_column(roles: Roles) -> str:
    return roles.columns.get("label") or roles.columns["target"]


def _may_be_names(task: NumberTask, table: Table, column: str) -> bool:
    known = set(task.model.companions.labels or ())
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


def _features(table: Table, roles: Roles, port: ir.Value) -> Array:
    # The input's own type halves the memory. What does not fit it is kept wide, for the match to name.
    narrow = np.float32 if port.dtype == ir.DataType.FLOAT else np.float64
    chunks = (chunk.floats(roles.features) for chunk in table.rows(roles.features))
    values = np.concatenate(
        [x.astype(narrow) if np.abs(x).max() <= np.finfo(narrow).max else x for x in chunks]
    )
    try:
        return values.reshape(len(values), *_example_shape(port))
    except ValueError:
        raise AutodiffError(
            f"The {counted(values.shape[1], 'column')} of {table.name} do not make the shape {port.shape} of "
            f"'{port.name}'. Save the data as arrays."
        ) from None
