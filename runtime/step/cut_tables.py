"""Shows a trainer's state with whole embedding tables, where its model has only the used rows."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence

import numpy as np

from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.base.results import CutTable

_DECAY = "_unused_decay"


class WholeTables(MutableMapping[str, Array]):
    """An unused row is its first value times the table's decay, which is state too. Its moments are zero."""

    def __init__(
        self, state: MutableMapping[str, Array], tables: Sequence[CutTable], manifest: Manifest
    ) -> None:
        self._state = state
        self._decays = {table.name + _DECAY: table.name for table in tables}
        self._tables = {table.name: table for table in tables}
        for table in tables:
            slots = manifest.update["slots"].get(table.name, {}).values()
            self._tables |= {name: table for name in slots if state[name].ndim == 2}

    def __getitem__(self, name: str) -> Array:
        if name in self._decays:
            return self._state[self._decays[name]][-1, :1]
        rows = self._state[name]
        if (table := self._tables.get(name)) is None:
            return rows
        whole = (
            table.whole.numpy() * rows[-1]
            if name == table.name
            else np.zeros(table.whole.shape.numpy(), rows.dtype)
        )
        whole[table.ids] = rows[:-1]
        return whole

    def __setitem__(self, name: str, values: Array) -> None:
        if name in self._decays or name in self._tables:
            name, part = (self._decays[name], -1) if name in self._decays else (name, slice(-1))
            rows = self._state[name]
            rows[part] = values if part == -1 else values[self._tables[name].ids]
            values = rows
        self._state[name] = values

    def __delitem__(self, name: str) -> None:
        del self._state[name]

    def __contains__(self, name: object) -> bool:
        return name in self._decays or name in self._state

    def __iter__(self) -> Iterator[str]:
        return iter([*self._state, *self._decays])

    def __len__(self) -> int:
        return len(self._state) + len(self._decays)
