"""The commands `train`, `evaluate` and `export`, as functions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnx_autodiff.cli.views.notebook import PythonConsole
from onnx_autodiff.cli.views.training import JobView, note_merge
from onnx_autodiff.runtime.engine.ort import custom_operators
from onnx_autodiff.runtime.jobs import evaluate as evaluating
from onnx_autodiff.runtime.jobs import export as exporting
from onnx_autodiff.runtime.jobs.finetune import TrainingResult, finetune
from onnx_autodiff.runtime.jobs.requests import Evaluating, Exporting, PathLike, Training
from onnx_autodiff.runtime.ranks.base import Ranks


def train(
    model: PathLike, *, data: Any, output: PathLike, quiet: bool = False, **flags: Any
) -> TrainingResult:
    """Fine-tune `model` in this process, as `autodiff train` does.

    Args:
        model: An .onnx file, a model's folder, or "hf://OWNER/REPO".
        data: A path, a dict of columns or of arrays, or a pandas, polars, Arrow or datasets object.
        output: A file, or a folder if the string ends in a slash or the folder exists.
        quiet: Print no summary and no progress. Warnings go through `warnings.warn` either way.
        **flags: The command's flags, with underscores. A repeatable one takes a string or a list.

    Returns:
        A record with `losses`, one for each step, and the keys of the command's `--json` as attributes.

    Example:
        result = train("hf://Xenova/all-MiniLM-L6-v2", data=frame, output="tuned/", validate=0.1, epochs=3)
        print(result.validation[-1]["accuracy"])
    """
    view = JobView(PythonConsole(quiet=quiet))
    with custom_operators(flags.pop("custom_ops", None)):
        result = finetune(Training.parse(model=model, data=data, output=output, **flags), view, Ranks())
    assert result is not None
    view.finished(result)
    return result


def evaluate(model: PathLike, *, data: Any, quiet: bool = False, **flags: Any) -> dict[str, Any]:
    """Measure `model` on `data`, as `autodiff evaluate` does. The arguments are those of `train`.

    Returns:
        `examples`, `loss`, the job's metrics, and the `files` that were written and the `warnings`.

    Example:
        evaluate("tuned/", data="test.csv", predictions="answers.csv")["accuracy"]
    """
    with custom_operators(flags.pop("custom_ops", None)):
        request = Evaluating.parse(model=model, data=data, **flags)
        return evaluating.evaluate(request, JobView(PythonConsole(quiet=quiet)))


def export(
    model: PathLike, *, state: Any = None, output: PathLike, quiet: bool = False, **flags: Any
) -> list[Path]:
    """Write `model` with trained weights, as `autodiff export` does, and return the files.

    Args:
        model: The model that the training model was compiled from.
        state: A checkpoint, a file or dict of arrays, or a `Trainer`, which knows its own adapters and head.
            It may be left out with `adapter`, a folder in PEFT's format.
        output: A file or a folder, as for `train`.
        quiet: Show no progress of a download.
        **flags: The flags that shaped the weights, such as `lora` and `new_head`.

    Example:
        export("model.onnx", state=trainer, output="tuned.onnx")
    """
    done = exporting.export(Exporting.parse(model=model, state=state, output=output, **flags), quiet=quiet)
    note_merge(PythonConsole(quiet=quiet), done.merge_error)
    return done.files
