"""JSON Lines, and JSON files that hold a list of objects.

Each row is parsed on its own. A schema for the whole file would turn labels into dates and numbers, and give
every turn of a chat the keys of all the others.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.tables.cells import shown
from onnx_autodiff.runtime.tables.database import ReadError, connect, pattern, stream
from onnx_autodiff.runtime.tables.limits import MAX_ROW_SIZE, require_few_columns, too_long
from onnx_autodiff.runtime.tables.source import Row, RowSource
from onnx_autodiff.runtime.tables.text_file import TextFile, utf8_copy

_LINES = 'Each line must hold one whole object, such as {"text": "..."}. A list goes in a .json file.'
_LIST = (
    'It must hold a list of objects, such as [{"text": "...", "label": "..."}]: pandas\' orient="records".'
)
_OBJECTS = f"""
    SELECT json FROM read_json_objects(
        ?, format = 'auto', hive_partitioning = false, maximum_object_size = {MAX_ROW_SIZE}
    )
"""


def read_json_lines(file: TextFile) -> RowSource:
    return _source(file.name, lambda: enumerate(file.lines(), 1), _LINES)


def read_json(file: TextFile) -> RowSource:
    return _source(file.name, lambda: _objects(file), _LIST)


def _objects(file: TextFile) -> Iterator[tuple[int, str]]:
    try:
        with utf8_copy(file.pieces()) as copy, connect(file.name, copy) as database:
            for number, (text,) in enumerate(stream(database, _OBJECTS, [pattern(copy)]), 1):
                if text and len(text) > MAX_ROW_SIZE:
                    raise too_long(f"Row {number} of {file.name}")
                yield number, text or "null"
    except ReadError as error:
        if "maximum_object_size" in error.report and "exceeded" in error.report:
            raise AutodiffError(f"{too_long(f'An object in {file.name}')} {_LIST}") from error
        # What follows the name of the temporary copy says where and what.
        cause = error.report.splitlines()[0].rpartition('table"')[2].strip(",:. ")
        raise AutodiffError(f"{file.name} is not valid JSON: {cause}. {_LIST}") from error


def _source(name: str, texts: Callable[[], Iterator[tuple[int, str]]], advice: str) -> RowSource:
    def records(decoder: json.JSONDecoder) -> Iterator[tuple[int, dict[str, object], int]]:
        for number, text in texts():
            if not text.strip():
                continue
            try:
                record = decoder.decode(text)
            except (ValueError, RecursionError) as error:
                cause = str(error)
                if isinstance(error, json.JSONDecodeError):
                    cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
                row = f"Row {number} of {name}, {shown(text.strip())},"
                raise AutodiffError(f"{row} is not valid JSON: {cause}. {advice}") from error
            if isinstance(record, dict):
                yield number, record, len(text)
            elif record is not None:
                raise AutodiffError(f"Row {number} of {name} is not a JSON object. {advice}")

    # A key may first turn up in the last row.
    keys: dict[str, object] = {}
    count = 0
    for _, record, _ in records(json.JSONDecoder(object_pairs_hook=_unique_keys)):
        keys |= record
        count += 1
        require_few_columns(name, len(keys))
    if count == 1 and keys and all(map(_is_column, keys.values())):
        raise AutodiffError(f"{name} holds one object of columns, not rows. {advice}")
    header = list(keys)

    def rows(_: object) -> Iterator[Row]:
        for number, record, size in records(json.JSONDecoder()):
            yield number, list(map(record.get, header)), size

    return RowSource(header, rows)


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} occurs twice")
    return record


def _is_column(value: object) -> bool:
    """A list of objects is not one: it may be a chat."""
    return isinstance(value, dict) or (
        isinstance(value, list) and not any(isinstance(x, dict) for x in value)
    )
