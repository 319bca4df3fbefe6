"""Pictures of a run's curves, and of a model's predictions."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.extras import require_extra
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.checkpoints.history import History
from onnx_autodiff.runtime.measure.metrics import FRACTIONS

_SUFFIXES = (".png", ".svg", ".pdf")
_TRAINING, _VALIDATION = "#0072b2", "#d55e00"
_SPAN_FOR_LOG_SCALE = 30
_MOST_MARKERS = 40
_MOST_CLASSES, _MOST_COUNTS_WRITTEN, _MOST_LETTERS = 100, 20, 32


def require_plotting(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot takes a name that ends in one of {', '.join(_SUFFIXES)}, not '{path}'.")
    require_extra("plot", "matplotlib", "--plot")


def plot_history(history: History, title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    metrics = {
        name: {epoch: x[name] for epoch, x in history.scores.items() if x.get(name) is not None}
        for name in history.scores.get(history.epochs, ())
    }
    metrics = {name: points for name, points in metrics.items() if points and name != "loss"}
    heights = [2, *[1] * len(metrics)]
    figure = Figure(figsize=(8, 4.5 + 1.5 * len(metrics)), dpi=150, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    _plot_losses(panels[0], history)
    panels[0].set_title(title, loc="left", parse_math=False)
    for panel, (name, points) in zip(panels[1:], metrics.items(), strict=True):
        _line(panel, points, color=_VALIDATION)
        panel.set_ylabel(f"Validation {name}")
        if name in FRACTIONS:
            panel.yaxis.set_major_formatter(PercentFormatter(1))
    panels[-1].set_xlabel("Epoch")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def plot_confusion(truths: Array, predictions: Array, labels: Sequence[str], title: str, path: Path) -> None:
    """Draw the confusion matrix. Of very many classes, it shows those that take part in most mistakes."""
    from matplotlib.figure import Figure

    shown = np.union1d(truths, predictions)
    if len(shown) > _MOST_CLASSES:
        wrong = truths != predictions
        mistakes = np.bincount(np.r_[truths[wrong], predictions[wrong]], minlength=shown[-1] + 1)[shown]
        shown = np.sort(shown[np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES]])
        title += f": the {_MOST_CLASSES} most confused classes"
    inside = np.isin(truths, shown) & np.isin(predictions, shown)
    counts = np.zeros((len(shown), len(shown)), int)
    np.add.at(counts, (shown.searchsorted(truths[inside]), shown.searchsorted(predictions[inside])), 1)
    recall = counts / np.maximum(np.bincount(truths, minlength=shown[-1] + 1)[shown, None], 1)

    side = 5 + 0.11 * len(shown)
    figure = Figure(figsize=(side + 1, side), dpi=150, layout="constrained")
    panel = figure.subplots()
    figure.colorbar(
        panel.imshow(recall, cmap="Blues", vmin=0, vmax=1), label="Fraction of the label", shrink=0.7
    )
    names = [labels[index][:_MOST_LETTERS] for index in shown]
    style: dict[str, Any] = {"parse_math": False, "fontsize": 9 if len(shown) <= _MOST_COUNTS_WRITTEN else 7}
    panel.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", **style)
    panel.set_yticks(range(len(shown)), names, **style)
    for (row, column), count in np.ndenumerate(counts) if len(shown) <= _MOST_COUNTS_WRITTEN else ():
        colour = "white" if recall[row, column] > 0.5 else "black"
        panel.text(
            column, row, f"{count:,}" if count else "", ha="center", va="center", color=colour, **style
        )
    panel.set(xlabel="Prediction", ylabel="Label")
    panel.set_title(title, loc="left", parse_math=False)
    figure.savefig(path)


def plot_scatter(targets: Array, predictions: Array, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 6), dpi=150, layout="constrained")
    panel = figure.subplots()
    panel.plot(targets.ravel(), predictions.ravel(), ".", color=_TRAINING, alpha=0.4, rasterized=True)
    panel.axline((targets.mean(), targets.mean()), slope=1, color="grey", linewidth=0.8)
    panel.set(xlabel="Target", ylabel="Prediction")
    panel.set_title(title, loc="left", parse_math=False)
    figure.savefig(path)


def _plot_losses(panel: Any, history: History) -> None:
    epochs = np.arange(1, history.steps + 1) / history.steps_per_epoch
    panel.plot(epochs, history.losses, color=_TRAINING, alpha=0.3, linewidth=0.8, label="Training, each step")
    means = {epoch - 0.5: history.mean_loss(epoch) for epoch in range(1, history.epochs + 1)}
    if history.steps_per_epoch > 1:
        _line(panel, means, color=_TRAINING, label="Training, mean of each epoch")
    if history.scores:
        _line(panel, {k: x["loss"] for k, x in history.scores.items()}, color=_VALIDATION, label="Validation")
    if history.losses and 0 < min(history.losses) * _SPAN_FOR_LOG_SCALE < max(history.losses):
        panel.set_yscale("log")
    panel.set_ylabel("Loss")
    panel.legend(frameon=False, loc="best" if history.steps < 10_000 else "upper right")


def _line(panel: Any, points: dict[Any, Any], **style: Any) -> None:
    marker = "o" if len(points) <= _MOST_MARKERS else None
    panel.plot(list(points), list(points.values()), marker=marker, markersize=4, **style)
