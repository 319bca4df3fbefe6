"""What each job is asked to do, from flags or keywords of any type."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeAlias

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.messages import did_you_mean, near_names, optimizer_advice
from onnx_autodiff.compiler.options import KEEP_MODES, SCHEDULES, Options, flag, strings
from onnx_autodiff.passes.adapt.peft_files import with_adapter
from onnx_autodiff.runtime.engine.providers import is_cpu
from onnx_autodiff.runtime.measure.metrics import METRICS
from onnx_autodiff.runtime.prepare.augment import parse_augment
from onnx_autodiff.runtime.tasks.task import Reading

PathLike: TypeAlias = str | os.PathLike[str]

EXPORT_OPTIONS = ("lora", "new_head", "tie", "untie", "quantized", "adapter")
_TRAINING_OPTIONS = (
    *("wrt", "of", "freeze", "stop_gradient", "allow_unused", "ties", "straight_through", "gradient"),
    *("loss", "teacher", "optimizer", "lr_scale", "clip_norm", "accumulate", "batch_norm", "dropout"),
    *("precision", "stitch", "tune", "memory_budget", "save", "recompute", *EXPORT_OPTIONS),
)
_READING = [field.name for field in fields(Reading)]
_RANGES = {"epochs": 1, "batch_size": 1, "patience": 1, "max_length": 1, "threads": 1, "seed": 0}
_LIMITS = {"threads": 4096, "seed": math.inf}
_CHOICES = {"schedule": SCHEDULES, "keep": KEEP_MODES, "metric": METRICS}
_PATHS = ("checkpoint", "log", "plot", "predictions", "save_adapter")


@dataclass(frozen=True)
class Training:
    model: PathLike
    output: PathLike
    # A path, or data in memory. `validate` may also be the fraction to hold out.
    data: Any
    options: Options
    reading: Reading
    # Without `--optimizer`, the job may choose the rates.
    has_optimizer: bool
    validate: Any = None
    epochs: int = 1
    batch_size: int | None = None
    seed: int = 0
    warmup: float | None = None
    schedule: str | None = None
    keep: str = "last"
    metric: str = "loss"
    patience: int | None = None
    checkpoint: Path | None = None
    resume: bool = False
    provider: str | None = None
    threads: int | None = None
    log: Path | None = None
    plot: Path | None = None
    save_adapter: Path | None = None
    merge: bool = False
    strict: bool = False
    no_check: bool = False

    @classmethod
    def parse(cls, **given: Any) -> Training:
        own, reading, shaping = _sorted(cls, given, _READING, _TRAINING_OPTIONS)
        options = with_adapter(Options.parse(**{"optimizer": "adamw"} | _implied(own) | shaping))
        own["validate"] = _as_fraction(own.get("validate"))
        return cls(**own, options=options, reading=reading, has_optimizer="optimizer" in shaping)

    def __post_init__(self) -> None:
        if self.no_check and self.strict:
            raise UsageError("--strict is for the check, which --no-check skips.")
        if self.resume and self.checkpoint is None:
            raise UsageError("--resume needs the --checkpoint DIR to resume from.")
        warmup = self.warmup or 0
        if not (isinstance(warmup, int | float) and 0 <= warmup < math.inf) or (warmup > 1 and warmup % 1):
            raise UsageError(f"--warmup is a number of updates or a fraction below 1, not {warmup!r}.")
        needing = {
            "--keep best": self.keep == "best",
            "--patience": self.patience,
            "--metric": self.metric != "loss",
        }
        if self.validate is None and (flags := [name for name, is_given in needing.items() if is_given]):
            raise UsageError(f"{flags[0]} needs --validate, with a file or a fraction such as 0.1.")


@dataclass(frozen=True)
class Evaluating:
    model: PathLike
    data: Any
    options: Options
    reading: Reading
    batch_size: int | None = None
    provider: str | None = None
    threads: int | None = None
    predictions: Path | None = None
    plot: Path | None = None

    @classmethod
    def parse(cls, **given: Any) -> Evaluating:
        own, reading, shaping = _sorted(
            cls, given, [x for x in _READING if x != "augment"], ("loss", "of", "teacher")
        )
        return cls(**own, options=Options.parse(**_implied(own) | shaping), reading=reading)


@dataclass(frozen=True)
class Exporting:
    model: PathLike
    output: PathLike
    options: Options
    reading: Reading
    # A path, a mapping of arrays, or a Trainer.
    state: Any = None
    save_adapter: Path | None = None
    merge: bool = False

    @classmethod
    def parse(cls, **given: Any) -> Exporting:
        own, reading, shaping = _sorted(cls, given, ["processor"], EXPORT_OPTIONS)
        if "state" not in own and "adapter" not in shaping:
            raise UsageError("There is nothing to export. Give --state FILE or --adapter DIR.")
        return cls(**own, options=with_adapter(Options.parse(**shaping)), reading=reading)


def _implied(own: dict[str, Any]) -> dict[str, Any]:
    return {} if is_cpu(own.get("provider")) else {"tune": "gpu"}


def _sorted(
    request: type, given: dict[str, Any], reading: Collection[str], shaping: Collection[str]
) -> tuple[dict[str, Any], Reading, dict[str, Any]]:
    """Return the request's own keywords, how to read the data, and the compiler's keywords."""
    own = [x.name for x in fields(request) if x.name not in ("options", "reading", "has_optimizer")]
    known = [*own, *reading, *shaping]
    if unknown := [name for name in given if name not in known]:
        advice = optimizer_advice(unknown[0]) if "optimizer" in known else None
        advice = advice or did_you_mean(near_names(unknown[0], known))
        raise UsageError(f"There is no keyword '{unknown[0]}'. {advice}".strip())
    if absent := [x for x in ("model", "data", "output") if x in own and given.get(x) is None]:
        raise UsageError(f"{absent[0]} is required, and cannot be None.")
    typed = {name: _typed(name, value) for name, value in given.items() if value is not None}
    own_part, reading_part, shaping_part = (
        {x: typed[x] for x in names if x in typed} for names in (own, reading, shaping)
    )
    return own_part, Reading(**reading_part), shaping_part


def _typed(name: str, value: Any) -> Any:
    if name in _RANGES:
        least, most = _RANGES[name], _LIMITS.get(name, 2**31 - 1)
        if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
            span = f"from {least} to {most:,}" if name == "threads" else f"from {least} up"
            raise UsageError(f"{flag(name)} takes a whole number {span}, not {value!r}.")
        return operator.index(value)
    if name in _CHOICES and value not in _CHOICES[name]:
        raise UsageError(f"{flag(name)} takes one of {', '.join(_CHOICES[name])}, not {value!r}.")
    if name in ("model", "output", "processor", *_PATHS) and not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} takes a path, and this is a {type(value).__name__}.")
    if name in ("column", "set"):
        return strings(name, [f"{key}={x}" for key, x in value.items()] if isinstance(value, dict) else value)
    if name == "augment":
        return parse_augment(",".join(strings(name, value)))
    return Path(value) if name in _PATHS else os.fspath(value) if name == "processor" else value


def _as_fraction(validate: Any) -> Any:
    """Return a number as a float, and data as it is. A file may be named like a number."""
    if not isinstance(validate, int | float | str) or (
        isinstance(validate, str) and os.path.exists(validate)
    ):
        return validate
    try:
        fraction = float(validate[:-1]) / 100 if str(validate).endswith("%") else float(validate)  # type: ignore[index]
    except ValueError:
        return validate
    if not 0 < fraction < 1:
        raise UsageError(f"--validate takes data, or a fraction between 0 and 1 to hold out, not {validate}.")
    return fraction
