"""What a checkpoint holds of a run, and whether another run may go on from it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.data_record import DataRecord
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.runtime.checkpoints.file import (
    BEST_PREFIX,
    CURVE,
    FILE_NAME,
    read_record,
    write_checkpoint,
)
from onnx_autodiff.runtime.checkpoints.history import History, Score
from onnx_autodiff.runtime.checkpoints.identity import Identity, differences
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.readers import Arrays, read_arrays


@dataclass(frozen=True)
class Record:
    """What a checkpoint says about its run, apart from how far it has come."""

    run: Identity
    # The length that the run was to have.
    epochs: int
    # Release 0.1.0 recorded none of these: the trained weights in order, and the data's fingerprints.
    weights: list[str] | None = None
    data: dict[str, int | str] | None = None
    validation: dict[str, int | str] | None = None
    # The names of the classes, where the data has them.
    labels: list[str] | None = None
    # What the tuned model is to remember of its data. Arrays have nothing.
    data_record: dict[str, Any] | None = None

    def validated(self, data: Dataset | None, saved: Saved | None) -> Record:
        """Return it with the fingerprint of the data that the scores are measured on."""
        earlier = None if saved is None else saved.record.validation
        return replace(self, validation=earlier if data is None else dict(data.fingerprint))


@dataclass(frozen=True)
class Snapshot:
    """The weights after an epoch."""

    epoch: int
    weights: Arrays


def save_run(folder: Path, record: Record, state: Arrays, history: History, best: Snapshot | None) -> None:
    tensors = state | {CURVE: np.array([history.rates, history.losses], np.float64).T}
    progress = {"step": history.steps, "scores": [{"epoch": k} | x for k, x in history.scores.items()]}
    if best is not None:
        tensors |= {BEST_PREFIX + name: values for name, values in best.weights.items()}
        progress["best_epoch"] = best.epoch
    described = {key: x for key, x in asdict(record).items() if key != "data_record" or x is not None}
    write_checkpoint(folder, tensors, described | progress)


@dataclass(frozen=True)
class Saved:
    folder: Path
    record: Record
    state: Arrays
    rates: list[float]
    losses: list[float]
    scores: dict[int, Score]
    best: Snapshot | None

    @property
    def steps(self) -> int:
        return len(self.losses)

    def require_same_run(self, identity: Identity) -> None:
        if found := differences(self.record.run, identity):
            raise self._foreign("; ".join(found))

    def require_same_data(self, data: Dataset) -> None:
        then, now = self.record.data, dict(data.fingerprint)
        if then is not None and (names := [x for x in now | then if now.get(x) != then.get(x)]):
            raise self._foreign(
                f"it was trained on other data than {data.name}, which differs in {quoted(names)}"
            )

    def _foreign(self, finding: str) -> AutodiffError:
        return AutodiffError(
            f"The checkpoint in '{self.folder}' belongs to another run: {finding}. "
            "Repeat that run's command, or give --checkpoint another folder."
        )


def saved_data_record(state: str | os.PathLike[str]) -> DataRecord | None:
    """Return what the run of a checkpoint would have its tuned model remember."""
    content = (read_record(state) or {}).get("data_record")
    try:
        return None if content is None else DataRecord.parse(content)
    except ValueError as error:
        raise AutodiffError(f"The record in '{state}' is damaged: {error}.") from error


def load_run(folder: Path) -> Saved | None:
    file = folder / FILE_NAME
    if not file.exists():
        return None
    found: Mapping[str, Any] = read_record(file) or {}
    try:
        run = dict(found["run"], optimizer=found["run"]["optimizer"])
        record = Record(run, found["epochs"], *map(found.get, ("weights", "data", "validation", "labels")))
        state = read_arrays(file)
        rates, losses = state.pop(CURVE).T.tolist()
        scores = {x.pop("epoch"): {"loss": x["loss"], **x} for x in found["scores"]}
        kept = {x.removeprefix(BEST_PREFIX): state.pop(x) for x in list(state) if x.startswith(BEST_PREFIX)}
        best = Snapshot(found["best_epoch"], kept) if kept else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise AutodiffError(
            f"'{file}' is damaged, or is no checkpoint. Remove it to start afresh."
        ) from error
    return Saved(folder, record, state, rates, losses, scores, best)
