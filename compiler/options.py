"""The choices that shape one training model. They mirror the command's flags."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike, fspath
from types import UnionType
from typing import Any

from onnx_autodiff.compiler.errors import UsageError

MODES = ("reverse", "forward", "jacobian", "hvp", "hessian")
TIES = ("split", "all", "first")
WEIGHT_MODES = ("initializers", "inputs")
STRATEGIES = ("recompute-minimal", "recompute-all-non-inputs", "add-fwd-outputs", "safe-add-fwd-outputs")
ROUNDING_OPERATORS = ("Floor", "Ceil", "Round", "Sign")
BATCH_NORM_MODES = ("frozen", "train")
TARGETS = ("cpu", "gpu")
DROPOUT_MODES = ("on", "off")
SCHEDULES = ("constant", "linear", "cosine")
QUANTIZED_MODES = ("frozen", "train")
PRECISIONS = ("float32", "int8", "float16")
KEEP_MODES = ("last", "best")
# The options that decide what trained weights mean, and so how they are exported.
SHAPING = ("lora", "new_head", "head_pool", "tie", "untie", "tie_embeddings")
POOLINGS = ("mean", "first", "last")
_EXACT = re.compile(r",\s*exact\s*=\s*(\w+)\s*$")
_NUMBERS: dict[str, type | UnionType] = {"clip_norm": int | float, "accumulate": int, "new_head": int}
_CHOICES = {
    "batch_norm": BATCH_NORM_MODES,
    "dropout": DROPOUT_MODES,
    "mode": MODES,
    "quantized": QUANTIZED_MODES,
    "precision": PRECISIONS,
    "tune": TARGETS,
    "ties": TIES,
    "weights": WEIGHT_MODES,
    "stitch": STRATEGIES,
    "straight_through": ROUNDING_OPERATORS,
}


@dataclass(frozen=True)
class Feeding:
    """What a job knows of all its batches. It reads nothing of the model but the loss and the state."""

    # The inputs that are always an empty cache, and those that are always false.
    empty: tuple[str, ...] = ()
    false: tuple[str, ...] = ()
    # The input that takes token ids, every id that it will get, and the most tokens of an example.
    tokens: str = ""
    ids: tuple[int, ...] | None = None
    longest: int = 0
    # The mask of the tokens, if neither the model's result nor the loss depends on what it hides.
    ignored_padding: str = ""
    # Whether an example gives the model the same values in every epoch and batch.
    is_repeatable: bool = False


@dataclass(frozen=True)
class Options:
    wrt: tuple[str, ...] = ()
    of: tuple[str, ...] = ()
    freeze: tuple[str, ...] = ()
    stop_gradient: tuple[str, ...] = ()
    allow_unused: bool = False
    # Inner tensors to return as well.
    expose: tuple[str, ...] = ()
    mode: str = "reverse"
    per_example: bool = False
    # "A=B", or "auto".
    tie: tuple[str, ...] = ()
    untie: tuple[str, ...] = ()
    # Whether the token table is tied with its copy in the output layer, as `tie_word_embeddings` says.
    tie_embeddings: bool = False
    ties: str = "split"
    straight_through: tuple[str, ...] = ()
    weights: str = "initializers"
    stitch: str = "safe-add-fwd-outputs"
    save: tuple[str, ...] = ()
    recompute: tuple[str, ...] = ()
    # "DOMAIN::NAME" or a node's name, to a model or the path of one.
    gradient: Mapping[str, Any] = field(default_factory=dict)
    # Those of its keys whose gradient is not the true derivative, on purpose.
    inexact: tuple[str, ...] = ()
    loss: tuple[str, ...] = ()
    # "MODEL[,temperature=T,scale=S,mask=NAME]".
    teacher: str | None = None
    optimizer: str | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    # "GLOB=F": a factor on the learning rate of some weights.
    lr_scale: tuple[str, ...] = ()
    # That factor for the weights of a new head, unless `lr_scale` names them.
    head_lr_scale: float = 1.0
    lora: str | None = None
    # Whether `lora` without targets leaves the output layer alone, as PEFT does.
    lora_spares_head: bool = False
    # PEFT's folder, which chooses the layers to adapt and their starting values.
    adapter: str | None = None
    quantized: str = "frozen"
    # The N and the pool of `--new-head N[,pool=...]`.
    new_head: int | None = None
    head_pool: str | None = None
    batch_norm: str | None = None
    dropout: str | None = None
    precision: str = "float32"
    tune: str = "cpu"
    memory_budget: float | None = None
    # Whether the backward graph becomes a model of its own.
    split: bool = False
    # Whether the update does, for replicas that average their gradients first.
    replicated: bool = False
    # The names of the state that a resumed run takes up. Statistics are shared or separate as they are there.
    resumed_state: tuple[str, ...] = ()
    feeding: Feeding | None = None

    @classmethod
    def parse(cls, **given: Any) -> Options:
        """Options from loosely typed values: None means the default, and one name may stand for a list."""
        defaults = {option.name: option.default for option in fields(cls)}
        parsed: dict[str, Any] = {}
        for name, value in given.items():
            if value is None:
                continue
            if name == "gradient":
                parsed |= _gradients(
                    value if isinstance(value, Mapping) else _pairs(name, strings(name, value))
                )
            elif name == "new_head" and isinstance(value, str):
                parsed |= _head(value)
            elif name in ("teacher", "adapter") and isinstance(value, PathLike):
                parsed[name] = fspath(value)
            elif name == "lr_scale" and isinstance(value, Mapping):
                parsed[name] = tuple(f"{glob}={factor}" for glob, factor in value.items())
            else:
                parsed[name] = strings(name, value) if isinstance(defaults[name], tuple) else value
        for name, choices in _CHOICES.items():
            value = parsed.get(name, ())
            if wrong := [x for x in (value if isinstance(value, tuple) else [value]) if x not in choices]:
                raise UsageError(f"{flag(name)} takes one of {', '.join(choices)}, not {wrong[0]!r}.")
        if wrong := [x for x in parsed.get("tie", ()) if not re.fullmatch(r"auto|[^=]+=.+", x)]:
            raise UsageError(f"--tie takes ORIGINAL=COPY or auto, not {wrong[0]!r}.")
        for name, kind in _NUMBERS.items():
            if name in parsed and not (isinstance(parsed[name], kind) and 0 < parsed[name] < 2**31):
                whole = "whole " if kind is int else ""
                raise UsageError(f"{flag(name)} takes a positive {whole}number, not {parsed[name]!r}.")
        for name in "optimizer", "lora", "teacher", "adapter":
            if not isinstance(parsed.get(name, ""), str):
                raise UsageError(f"{flag(name)} takes a string, not {parsed[name]!r}.")
        return cls(**parsed)

    @property
    def shaping(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SHAPING if getattr(self, name)}

    @property
    def changes_outputs(self) -> bool:
        """Whether the training model may compute other outputs than its source."""
        return any(x is not None for x in (self.new_head, self.batch_norm, self.dropout))

    @property
    def is_second_order(self) -> bool:
        return self.mode in ("hvp", "hessian")

    @property
    def lr_scales(self) -> list[tuple[str, float]]:
        """The name or glob and the factor of each `--lr-scale`, in order."""
        return list(map(_scale, self.lr_scale))

    def __post_init__(self) -> None:
        if self.head_pool not in (None, *POOLINGS):
            raise UsageError(f"--new-head pool is one of {', '.join(POOLINGS)}, not {self.head_pool!r}.")
        if self.quantized == "train" and (self.lora or self.adapter):
            raise UsageError("--quantized train changes the weights that adapters keep frozen. Choose one.")
        if self.lr_scales and self.optimizer is None:
            raise UsageError("--lr-scale needs an --optimizer.")
        if self.optimizer is None and (self.clip_norm or self.accumulate > 1):
            raise UsageError(f"{'--clip-norm' if self.clip_norm else '--accumulate'} needs an --optimizer.")
        budget = self.memory_budget
        if budget is not None and not (isinstance(budget, int | float) and 0 <= budget <= 1):
            raise UsageError(f"--memory-budget is a fraction from 0 to 1, not {budget!r}.")
        if self.optimizer is None and self.replicated:
            raise UsageError("--update needs an --optimizer.")
        if self.optimizer is not None and self.split:
            raise UsageError("--optimizer makes one model that is a whole step, so it excludes --backward.")
        other = f"--mode {self.mode}" if self.mode != "reverse" else "--per-example" * bool(self.per_example)
        for excluded, is_given in (
            ("--optimizer", self.optimizer is not None),
            ("--backward", self.split),
            (f"--precision {self.precision}", self.precision == "int8"),
        ):
            if other and is_given:
                raise UsageError(f"{excluded} is for one gradient of a whole batch, so it excludes {other}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def strings(name: str, value: Any) -> tuple[str, ...]:
    listed = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(entry, str | PathLike) for entry in listed):
        raise UsageError(f"{flag(name)} takes a string or a list of strings, not {value!r}.")
    return tuple(map(str, listed))


def _pairs(name: str, entries: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for entry in entries:
        key, _, value = entry.partition("=")
        if not (key and value):
            raise UsageError(f"{flag(name)} takes DOMAIN::NAME=FILE.onnx or NODE=FILE.onnx, not {entry!r}.")
        if pairs.setdefault(key, value) != value:
            raise UsageError(f"{flag(name)} is given twice for {key}.")
    return pairs


def _gradients(given: Mapping[Any, Any]) -> dict[str, Any]:
    """`,exact=false` follows the file or, where that is a model in memory, the name."""
    files, inexact = {}, []
    for key, file in given.items():
        name, *marks = _EXACT.split(re.sub(r"^(ai\.onnx)?::", "", str(key)))
        if isinstance(file, str):
            file, *later = _EXACT.split(file)
            marks += later
        files[name] = file
        if wrong := [mark for mark in marks if mark.lower() not in ("", "true", "false")]:
            raise UsageError(f"--gradient exact is true or false, not {wrong[0]!r}.")
        inexact += [name] * ("false" in map(str.lower, marks))
    return {"gradient": files, "inexact": tuple(inexact)}


def _head(text: str) -> dict[str, Any]:
    found = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:,\s*pool\s*=\s*(\w+)\s*)?", text)
    if found is None:
        raise UsageError(f"--new-head takes N or N,pool={'|'.join(POOLINGS)}, not {text!r}.")
    return {"new_head": int(found[1])} | ({"head_pool": found[2]} if found[2] else {})


def _scale(entry: str) -> tuple[str, float]:
    glob, _, text = entry.rpartition("=")
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not (glob.strip() and 0 <= factor < math.inf):
        raise UsageError(f"--lr-scale takes GLOB=F, where F is a number of 0 or more, not {entry!r}.")
    return glob.strip(), factor
