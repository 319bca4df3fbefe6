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
from onnx_autodiff.runtime.tables.leftovers import leftover_warnings
from onnx_autodiff.runtime.tables.roles import Roles, find_roles
from onnx_autodiff.runtime.tables.table import Table, is_table, open_table
from onnx_autodiff.runtime.tasks.arrays import ArrayTask, NamedArrays
from onnx_autodiff.runtime.tasks.numbers import NumberTask
from onnx_autodiff.runtime.tasks.pictures import PictureTask, values_of_a_picture
from onnx_autodiff.runtime.tasks.published import Published
from onnx_autodiff.runtime.tasks.task import Reading, Task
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
    if form == _TABLE:
        tables = [open_table(source, reading.encoding) for source in sources]
        return _table_task(published, loaded, tables, options, reading, trains=trains)
    if form == _PICTURES:
        pictures = PictureTask(published, options, reading, trains=trains)
        pictures.recall(loaded)
        pictures.read([(os.fspath(path), PictureFolder(Path(path))) for path in sources], loaded)
        return pictures
    arrays = ArrayTask(published, options, reading, trains=trains)
    arrays.read(list(map(_named_arrays, sources, ("data", "validate"))), loaded)
    return arrays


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


def _table_task(
    published: Published,
    loaded: ir.Model,
    tables: Sequence[Table],
    options: Options,
    reading: Reading,
    *,
    trains: bool,
) -> Task:
    head = None if token_input(published.ports) is None else describe_head(loaded)
    if head is None and len(tables[0].columns) < values_of_a_picture(published.ports):
        raise AutodiffError(
            f"This model takes pictures, and {tables[0].name} is a table with too few columns to hold their "
            "pixels. Give --data a folder that has a folder of pictures for each class."
        )
    kinds = ["numbers"] if head is None else kinds_for(head)
    sources: list[tuple[Table, Roles]] = []
    for table in tables:
        sources.append((table, find_roles(table, reading.column, numbers=head is None, kinds=kinds)))
        first, roles = sources[0][1], sources[-1][1]
        if (roles.kind, roles.columns.keys()) != (first.kind, first.columns.keys()) and head is not None:
            raise AutodiffError(
                f"{table.name} has the roles {quoted(roles.columns)}, and {tables[0].name} "
                f"{quoted(first.columns)}. Give both the same columns."
            )
    task: Task
    if head is None:
        task = numbers = NumberTask(published, options, reading, trains=trains)
        numbers.recall(loaded)
        numbers.read_tables(sources, loaded)
    else:
        task = text = TextTask(published, options, reading, trains=trains)
        text.recall(loaded)
        text.read(sources, loaded, head)
        text.warnings += leftover_warnings(*sources[0])
    if unused := sources[0][1].unused:
        task.note("Columns", f"Not used: {quoted(unused)}")
    return task
