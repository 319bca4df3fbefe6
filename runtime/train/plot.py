"""The loss curve as a picture."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.runtime.checkpoints.history import History

_SUFFIXES = (".png", ".svg", ".pdf")
_TRAINING, _VALIDATION = "#0072b2", "#d55e00"
_SPAN_FOR_LOG_SCALE = 30
_MOST_MARKERS = 40


def require_plotting(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot takes a name that ends in one of {', '.join(_SUFFIXES)}, not '{path}'.")
    if importlib.util.find_spec("matplotlib") is None:
        raise AutodiffError("--plot needs matplotlib: pip install '.[plot]' in a clone. Or use --log.")


def plot_history(history: History, title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    accuracies = {epoch: x.accuracy for epoch, x in history.scores.items() if x.accuracy is not None}
    figure = Figure(figsize=(8, 6 if accuracies else 4.5), dpi=150, layout="constrained")
    heights = [2, 1] if accuracies else [1]
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    _plot_losses(panels[0], history)
    panels[0].set_title(title, loc="left", parse_math=False)
    if accuracies:
        _line(panels[1], accuracies, color=_VALIDATION)
        panels[1].set_ylabel("Validation accuracy")
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    panels[-1].set_xlabel("Epoch")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def _plot_losses(panel: Any, history: History) -> None:
    places = np.arange(1, history.steps + 1) / history.steps_per_epoch
    panel.plot(places, history.losses, color=_TRAINING, alpha=0.3, linewidth=0.8, label="Training, each step")
    means = {epoch - 0.5: history.mean_loss(epoch) for epoch in range(1, history.epochs + 1)}
    if history.steps_per_epoch > 1:
        _line(panel, means, color=_TRAINING, label="Training, mean of each epoch")
    if history.scores:
        _line(panel, {k: x.loss for k, x in history.scores.items()}, color=_VALIDATION, label="Validation")
    if history.losses and 0 < min(history.losses) * _SPAN_FOR_LOG_SCALE < max(history.losses):
        panel.set_yscale("log")
    panel.set_ylabel("Loss")
    panel.legend(frameon=False, loc="best" if history.steps < 10_000 else "upper right")


def _line(panel: Any, points: dict[Any, Any], **style: Any) -> None:
    marker = "o" if len(points) <= _MOST_MARKERS else None
    panel.plot(list(points), list(points.values()), marker=marker, markersize=4, **style)
