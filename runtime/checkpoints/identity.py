"""What identifies a run, so that a checkpoint serves no other."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.location import locate
from onnx_autodiff.compiler.options import SHAPING, Options, flag
from onnx_autodiff.passes.adapt.peft_files import peft_files
from onnx_autodiff.passes.objective.teacher import Teacher
from onnx_autodiff.runtime.checkpoints.file import read_record
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.training.lora import Lora
from onnx_autodiff.training.optimizers.update import Recipe

Identity = dict[str, Any]

# These change how a step is computed, and not what.
_NEUTRAL = (
    *("allow_unused", "stitch", "save", "recompute", "tune", "memory_budget"),
    *("replicated", "feeding", "precision"),
)
_PLANNED = ("examples", "batch_size", "seed", "warmup", "schedule")
_NOT_FLAGS = {
    "examples": "the number of examples",
    "lr": "lr",
    "head_pool": "the pool of --new-head",
    "head_lr_scale": "the new head's multiple of lr",
    "tie_embeddings": "tie_word_embeddings",
}


def identify(model_files: Sequence[Path], options: Options, augment: Sequence[str] = ()) -> Identity:
    """The model and the flags. Not the compiled graph: a later release may emit another."""
    defaults = Options()
    names = [option.name for option in fields(Options) if option.name not in _NEUTRAL]
    given = {
        name: getattr(options, name) for name in names if getattr(options, name) != getattr(defaults, name)
    }
    if options.precision == "float16":  # It adds the loss scale to the state.
        given["precision"] = options.precision
    if options.loss:
        given["loss"] = list(map(_by_content, options.loss))
    if options.teacher:
        teacher = Teacher.parse(options.teacher)
        given["teacher"] = options.teacher.replace(teacher.model, _digest(locate(teacher.model).file), 1)
    if options.adapter:
        given["adapter"] = _digest(*peft_files(options.adapter))
    if augment:
        given["augment"] = sorted(augment)
    if options.gradient:
        given["gradient"] = {name: _digest(file) for name, file in options.gradient.items()}
    given["optimizer"] = _spelt_alike(str(options.optimizer))
    given["model"] = _digest(*model_files)
    identity: Identity = json.loads(json.dumps(given))
    return identity


def with_plan(identity: Identity, plan: Plan) -> Identity:
    return identity | {name: getattr(plan, name) for name in _PLANNED}


def differences(theirs: Identity, ours: Identity) -> list[str]:
    """What keeps a run from going on where another stopped. The plan counts if `ours` has one."""
    then, now = (_split_adjustable(identity)[0] for identity in (theirs, ours))
    keys = [key for key in now | then if key in now or key not in _PLANNED]
    return [_difference(key, then.get(key), now.get(key)) for key in keys if then.get(key) != now.get(key)]


def adjustments(theirs: Identity, ours: Identity) -> list[str]:
    """The differences that a resumed run may have."""
    then, now = (_split_adjustable(identity)[1] for identity in (theirs, ours))
    return [_difference(key, then[key], now[key]) for key in now if then[key] != now[key]]


def _split_adjustable(identity: Identity) -> tuple[Identity, Identity]:
    """All but the rate and the clipping, on which no state depends, and those two."""
    fixed, optimizer = dict(identity), str(identity["optimizer"])
    fixed["optimizer"] = ",".join(part for part in optimizer.split(",") if not part.startswith("lr="))
    return fixed, {"lr": Recipe.parse(optimizer).settings["lr"], "clip_norm": fixed.pop("clip_norm", None)}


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


def _difference(key: str, then: Any, now: Any) -> str:
    def shown(value: Any) -> str:
        return "not given" if value is None else " ".join(value) if isinstance(value, list) else str(value)

    if key == "model":
        return "it trained another model"
    return f"{_NOT_FLAGS.get(key) or flag(key)} was {shown(then)}, and is {shown(now)}"


def shaped_as_saved(state: Path, options: Options) -> Options:
    """Return `options` with what the checkpoint's run chose by itself. Its flags must be repeated.

    Plain arrays carry no record, and so are taken on trust.
    """
    record = read_record(state) or {}
    if not isinstance(run := record.get("run"), dict):
        return options
    options = replace(options, tie_embeddings=bool(run.get("tie_embeddings")))
    if record.get("labels") and options.new_head in (None, run.get("new_head")) and not options.head_pool:
        options = replace(options, new_head=run.get("new_head"), head_pool=run.get("head_pool"))
    if run.get("adapter") and options.adapter is None:
        raise AutodiffError(f"The checkpoint '{state}' started from an --adapter. Repeat that flag.")
    ours = json.loads(json.dumps({key: getattr(options, key) or None for key in SHAPING}))
    if differing := [key for key in SHAPING if _meaning(key, run.get(key)) != _meaning(key, ours[key])]:
        found = "; ".join(_difference(key, run.get(key), ours[key]) for key in differing)
        raise AutodiffError(
            f"The checkpoint '{state}' was trained with other flags: {found}. Repeat its flags."
        )
    return options


def _meaning(key: str, value: Any) -> object:
    """A flag's value, whatever its order and whichever defaults it spells out."""
    if key == "lora" and isinstance(value, str):
        lora = Lora.parse(value)
        return lora.rank, lora.scale, set(lora.targets)
    return set(map(str, value)) if isinstance(value, list) else value
