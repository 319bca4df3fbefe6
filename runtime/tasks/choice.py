"""Opens a model and its data, and picks the task that they imply."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import Options, flag
from onnx_autodiff.passes.head.head import describe_head
from onnx_autodiff.runtime.data.filling import token_input
from onnx_autodiff.runtime.data.readers import array_files, open_arrays
from onnx_autodiff.runtime.prepare.pictures import PictureFolder, is_picture_folder
from onnx_autodiff.runtime.tables.roles import Roles, find_roles
from onnx_autodiff.runtime.tables.table import Table, is_table, open_table
from onnx_autodiff.runtime.tasks.arrays import ArrayTask, NamedArrays
from onnx_autodiff.runtime.tasks.leftovers import leftover_warnings
from onnx_autodiff.runtime.tasks.numbers import NumberTask
from onnx_autodiff.runtime.tasks.pictures import PictureTask, values_of_a_picture
from onnx_autodiff.runtime.tasks.published import Published
from onnx_autodiff.runtime.tasks.task import Reading, Task
from onnx_autodiff.runtime.tasks.teacher import PublishedTeacher
from onnx_autodiff.runtime.tasks.text import TextTask, kinds_for

_ARRAYS, _TABLE, _PICTURES = "arrays", "a table", "pictures"
_FLAGS_FOR = {"column": _TABLE, "encoding": _TABLE, "max_length": _TABLE, "augment": _PICTURES}


def open_task(
    model: str | os.PathLike[str],
    sources: Sequence[Any],
    options: Options,
    reading: Reading,
    *,
    trains: bool,
    quiet: bool,
) -> Task:
    """Return the task with its `sources` read. The first decides; the others must be of its kind."""
    published, loaded = Published.open(model, reading.processor, quiet=quiet)
    form, *others = (_form_of(source, published) for source in sources)
    if any(other != form for other in others):
        raise AutodiffError(f"--data is {form}, and --validate is {others[0]}. Give both in one form.")
    for name, wanted in _FLAGS_FOR.items():
        if getattr(reading, name) and form != wanted:
            raise UsageError(f"{flag(name)} is for {wanted}, and --data is {form}.")
    teacher = PublishedTeacher.open(options.teacher, quiet=quiet) if options.teacher else None
    task: Task
    if form == _TABLE:
        tables = [open_table(source, reading.encoding) for source in sources]
        kind = NumberTask if token_input(published.ports) is None else TextTask
        task = kind(published, options, reading, trains=trains, teacher=teacher)
        _read_tables(task, loaded, tables)
    elif form == _PICTURES:
        task = pictures = PictureTask(published, options, reading, trains=trains, teacher=teacher)
        pictures.recall(loaded)
        pictures.read([(os.fspath(x), PictureFolder(x, may_be_flat=bool(teacher))) for x in sources], loaded)
    else:
        task = arrays = ArrayTask(published, options, reading, trains=trains, teacher=teacher)
        arrays.read(list(map(_named_arrays, sources, ("data", "validate"))), loaded)
    if teacher is not None:
        teacher.require_same_order(task.labels or (not task.options.new_head and task.class_names) or ())
    return task


def _form_of(source: Any, published: Published) -> str:
    if isinstance(source, Mapping) and not source.keys().isdisjoint(published.ports):
        columns = (np.ndim(x) < 2 for x in source.values() if hasattr(x, "shape"))
        # A table may have a column that happens to be named like the input.
        is_table_of_numbers = len(source) > len(published.ports) + 1 and all(columns)
        return _TABLE if is_table_of_numbers and len(published.ports) == 1 else _ARRAYS
    if isinstance(source, Mapping) and any(getattr(x, "ndim", 1) > 1 for x in source.values()):
        return _ARRAYS
    if is_table(source):
        return _TABLE
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            "data is a path, a dict of columns or arrays, or an object with Arrow's stream interface, "
            f"and this is a {type(source).__name__}."
        )
    return _PICTURES if is_picture_folder(Path(source)) else _ARRAYS


def _named_arrays(source: Any, keyword: str) -> NamedArrays:
    if not isinstance(source, Mapping):
        return NamedArrays(str(Path(source)), open_arrays(source), array_files(Path(source)))
    try:
        return NamedArrays(keyword, {str(name): np.asarray(values) for name, values in source.items()})
    except ValueError as error:
        raise AutodiffError(f"'{keyword}' holds rows of unequal length. Pad them alike.") from error


def _read_tables(task: Task, loaded: ir.Model, tables: Sequence[Table]) -> None:
    head = describe_head(loaded) if isinstance(task, TextTask) else None
    if head is None and len(tables[0].columns) < values_of_a_picture(task.model.ports):
        raise AutodiffError(
            f"This model takes pictures, and {tables[0].name} is a table with too few columns to hold their "
            "pixels. Give --data a folder that has a folder of pictures for each class."
        )
    has_teacher = task.teacher is not None
    kinds = ["numbers"] if head is None else kinds_for(head, has_teacher=has_teacher)
    sources: list[tuple[Table, Roles]] = []
    for table in tables:
        roles = find_roles(
            table, task.reading.column, numbers=head is None, kinds=kinds, has_teacher=has_teacher
        )
        sources.append((table, roles))
        first = sources[0][1]
        if bool(roles.columns) != bool(first.columns):
            raise AutodiffError(
                f"Only one of {tables[0].name} and {table.name} has labels. Give both or neither."
            )
        if (roles.kind, roles.columns.keys()) != (first.kind, first.columns.keys()) and head is not None:
            raise AutodiffError(
                f"{table.name} has the roles {quoted(roles.columns)}, and {tables[0].name} "
                f"{quoted(first.columns)}. Give both the same columns."
            )
    task.recall(loaded)
    if isinstance(task, NumberTask):
        task.read_tables(sources, loaded)
    elif isinstance(task, TextTask) and head is not None:
        task.read(sources, loaded, head)
        task.warnings += leftover_warnings(*sources[0])
    if unused := sources[0][1].unused:
        task.note("Columns", f"Not used: {quoted(unused)}")
