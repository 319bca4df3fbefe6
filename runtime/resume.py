"""A run's checkpoint folder: what identifies the run, saving it, and taking it up again."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.options import Options, flag
from onnx_autodiff.runtime.arrays import Arrays, read_arrays
from onnx_autodiff.runtime.checkpoint import CURVE, FILE_NAME, read_record, write_checkpoint
from onnx_autodiff.runtime.history import History, Score
from onnx_autodiff.runtime.schedule import Plan
from onnx_autodiff.training.lora import Lora
from onnx_autodiff.training.update import Recipe

# These change how a step is computed, and not what.
_NEUTRAL = ("allow_unused", "stitch", "save", "recompute", "tune", "memory_budget", "replicated")
# These decide what the saved weights mean.
_SHAPING = ("lora", "new_head", "tie", "untie")


def identify(model_files: Sequence[Path], options: Options, plan: Plan) -> dict[str, Any]:
    """What must be equal for a run to go on. Not the compiled graph: a later release may emit another."""
    defaults = Options()
    names = [option.name for option in fields(Options) if option.name not in _NEUTRAL]
    given = {
        name: getattr(options, name) for name in names if getattr(options, name) != getattr(defaults, name)
    }
    if options.loss:
        given["loss"] = list(map(_by_content, options.loss))
    if options.gradient:
        given["gradient"] = {name: _digest(file) for name, file in options.gradient.items()}
    given["optimizer"] = _spelt_alike(str(options.optimizer))
    given |= {name: getattr(plan, name) for name in ("examples", "batch_size", "seed", "warmup", "schedule")}
    given["model"] = _digest(*model_files)
    identity: dict[str, Any] = json.loads(json.dumps(given))
    return identity


def _digest(*files: str | Path) -> str:
    digest = hashlib.sha256()
    for path in files:
        with open(path, "rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _by_content(loss: str) -> str:
    """A loss file may move, but not change."""
    files = [path for path in (loss, loss.rpartition(",")[0]) if "." in path and os.path.isfile(path)]
    return loss.replace(files[0], _digest(files[0])) if files else loss


def _spelt_alike(optimizer: str) -> str:
    recipe = Recipe.parse(optimizer)
    defaults = Recipe.parse(recipe.name).settings
    changed = [f"{key}={value}" for key, value in sorted(recipe.settings.items()) if value != defaults[key]]
    return ",".join([recipe.name, *changed])


@dataclass(frozen=True)
class Saved:
    state: Arrays
    history: History
    # The length that the run was to have.
    epochs: int


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    identity: Mapping[str, Any]
    plan: Plan

    def save(self, state: Arrays, history: History) -> None:
        curve = np.array([history.rates, history.losses], np.float64).T
        scores = [{"epoch": epoch} | asdict(score) for epoch, score in history.scores.items()]
        record = {"run": self.identity, "step": history.steps, "epochs": self.plan.epochs, "scores": scores}
        write_checkpoint(self.folder, state | {CURVE: curve}, record)

    def load(self) -> Saved | None:
        file = self.folder / FILE_NAME
        if not file.exists():
            return None
        record = read_record(file) or {}
        try:
            self._require_same_run(dict(record["run"]))
            state = read_arrays(file)
            rates, losses = state.pop(CURVE).T.tolist()
            scores = {x["epoch"]: Score(x["loss"], x["accuracy"]) for x in record["scores"]}
            return Saved(state, History(self.plan.steps_per_epoch, rates, losses, scores), record["epochs"])
        except (KeyError, TypeError, ValueError) as error:
            raise self._damaged() from error

    def _damaged(self) -> AutodiffError:
        return AutodiffError(
            f"'{self.folder / FILE_NAME}' is damaged, or is no checkpoint. Remove it to start afresh."
        )

    def _require_same_run(self, theirs: Mapping[str, Any]) -> None:
        ours = self.identity
        differing = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
        if differing:
            found = "; ".join(_difference(key, theirs.get(key), ours.get(key)) for key in differing)
            raise AutodiffError(
                f"The checkpoint in '{self.folder}' belongs to another run: {found}. "
                "Repeat that run's command, or give --checkpoint another folder."
            )


def _difference(key: str, then: Any, now: Any) -> str:
    def shown(value: Any) -> str:
        return "not given" if value is None else " ".join(value) if isinstance(value, list) else str(value)

    if key == "model":
        return "it trained another model"
    subject = "the number of examples" if key == "examples" else flag(key)
    return f"{subject} was {shown(then)}, and is {shown(now)}"


def require_same_shaping(state: Path, options: Options) -> None:
    """Refuse to export a checkpoint under other flags than its run's. Plain arrays carry no record."""
    run = (read_record(state) or {}).get("run")
    if not isinstance(run, dict):
        return
    ours = json.loads(json.dumps({key: getattr(options, key) or None for key in _SHAPING}))
    if differing := [key for key in _SHAPING if _meaning(key, run.get(key)) != _meaning(key, ours[key])]:
        found = "; ".join(_difference(key, run.get(key), ours[key]) for key in differing)
        raise AutodiffError(
            f"The checkpoint '{state}' was trained with other flags: {found}. Repeat its flags."
        )


def _meaning(key: str, value: Any) -> object:
    """A flag's value, whatever its order and whichever defaults it spells out."""
    if key == "lora" and isinstance(value, str):
        lora = Lora.parse(value)
        return lora.rank, lora.scale, set(lora.targets)
    return set(map(str, value)) if isinstance(value, list) else value


def prepare_folder(folder: Path, *, resume: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise AutodiffError(
            f"Cannot keep checkpoints in '{folder}': {error.strerror}. Give --checkpoint a writable folder."
        ) from error
    if not resume and (folder / FILE_NAME).exists():
        raise AutodiffError(
            f"'{folder}' holds a checkpoint already. Add --resume to go on from it, or name another folder."
        )
