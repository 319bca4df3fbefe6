"""Attaches the losses of `--loss` to the model, and makes their sum its output `loss`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import DOUBLE, FLOAT, Builder, Expr
from onnx_autodiff.compiler.build.fixed_rank import with_fixed_rank
from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.graph.graphs import defined
from onnx_autodiff.compiler.options import POOLINGS
from onnx_autodiff.compiler.shapes.facts import Facts, declare, facts_of
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.results import Loss, LossTerm, Program
from onnx_autodiff.passes.normalise.user_graphs import load_user_graph
from onnx_autodiff.passes.objective.class_labels import declared_labels
from onnx_autodiff.passes.objective.custom_loss import inline_loss
from onnx_autodiff.passes.objective.prediction import embedding_pool, judged_tensor, warn_of_hidden_units
from onnx_autodiff.passes.objective.probabilities import Reader
from onnx_autodiff.passes.objective.selection import float_outputs
from onnx_autodiff.passes.objective.teacher import Teacher, distillation_terms
from onnx_autodiff.passes.weights.aliases import find_aliases
from onnx_autodiff.passes.weights.names import Matcher
from onnx_autodiff.training.losses.catalogue import LOG_LOSSES, LOSSES
from onnx_autodiff.training.losses.masks import Mask, laid_over, matching_axes
from onnx_autodiff.training.losses.pooling import is_attention_mask, mask_inputs
from onnx_autodiff.training.losses.prediction import LEAST_COUNT, LabelledSum, Prediction
from onnx_autodiff.training.losses.targets import Targets
from onnx_autodiff.training.probabilities.forms import Probabilities, rounded
from onnx_autodiff.training.settings import defaults_of, parse_settings, split_name, split_path

# The keys that every built-in loss takes.
_SHARED = {"of": None, "scale": 1.0, "reduction": "mean", "pool": None, "mask": None}


@dataclass(frozen=True)
class _Request:
    """One `--loss`. A file has no tensor."""

    name: str
    settings: dict[str, Any]
    tensor: ir.Value | None = None

    @property
    def seeks_logits(self) -> bool:
        return self.name in LOG_LOSSES and self.settings["probabilities"] is not False


def attach_losses(program: Program) -> Loss:
    """Return what `--loss` added to the top graph."""
    context = program.context
    if not (context.options.loss or context.options.teacher):
        return Loss()
    graph, aliases = context.model.graph, find_aliases(context.model)
    requests = [_parsed(program, aliases, text) for text in context.options.loss]
    is_unreduced = any(x.settings.get("reduction") == "none" for x in requests)
    if is_unreduced and (len(requests) > 1 or context.options.teacher or context.options.optimizer):
        raise UsageError("reduction=none gives no scalar, so it excludes other losses and an optimizer.")
    patterns = {x.settings.get("of", "") for x in requests}
    if requests and None not in patterns and not patterns.issuperset(context.options.of):
        context.warn("--of has no effect, because each loss names its own tensors")
    Reader(context, aliases).inline_activations(
        x.tensor for x in requests if x.tensor is not None and x.seeks_logits
    )
    before = set(defined(graph))
    name = context.names.fresh("loss")
    losses = _Losses(program, aliases)
    built = [losses.build(request, position) for position, request in enumerate(requests)]
    if context.options.teacher:
        built += losses.distil(Teacher.parse(context.options.teacher))
    terms = [losses.op.wrap(term.value) for term in built]
    dtype = DOUBLE if any(term.dtype == DOUBLE for term in terms) else FLOAT
    first, *others = (term.cast(dtype) for term in terms)
    output = losses.op.copy(sum(others, first)).value
    output.name = name
    graph.outputs.append(declare(output, facts_of(output) if is_unreduced else Facts(dtype, ())))
    tensors = set(defined(graph)) - before
    annotate(context)
    targets = losses.targets
    return Loss(
        name,
        built,
        tensors,
        losses.predictions,
        losses.accuracy,
        targets.names,
        targets.expectations,
        losses.files,
        losses.scores,
        losses.sums,
    )


@contextmanager
def _blaming(name: str, flag: str = "--loss") -> Iterator[None]:
    try:
        yield
    except AutodiffError as error:
        raise type(error)(f"{flag} {name}: {error}") from error


def _parsed(program: Program, aliases: Mapping[str, str], text: str) -> _Request:
    if (file := split_path(text)) is not None:
        path, given = file
        return _Request(path, parse_settings(f"--loss {path}", given, {"scale": _SHARED["scale"]}))
    name, given = split_name("--loss", text, LOSSES)
    keys = _SHARED | defaults_of(LOSSES[name])
    if name in LOG_LOSSES:  # True or false if it is given, and otherwise for the model to show.
        keys["probabilities"] = False if re.search(r"(^|,)\s*probabilities\b", given) else None
    settings = parse_settings(f"--loss {name}", given, keys)
    with _blaming(name):
        reductions = ("mean", "sum", "none", *["batchmean"] * (name == "kl-div"))
        if settings["reduction"] not in reductions:
            raise UsageError(f"reduction is one of {', '.join(reductions)}, not '{settings['reduction']}'.")
        if settings["pool"] not in (None, "", *POOLINGS):
            raise UsageError(f"pool is one of {', '.join(POOLINGS)}, not '{settings['pool']}'.")
        tensor = judged_tensor(program, aliases, name, settings["of"])
    if name in LOG_LOSSES:
        warn_of_hidden_units(program, name, tensor)
    if name == "contrastive":
        settings["pool"] = embedding_pool(program.context, tensor, settings["pool"])
    return _Request(name, settings, tensor)


class _Losses:
    def __init__(self, program: Program, aliases: Mapping[str, str]) -> None:
        context, self.aliases, self.has_new_head = program.context, aliases, bool(program.adapted.head)
        self.graph, self.reader = context.model.graph, Reader(context, aliases)
        self.op = Builder(context, self.graph, prefix="loss")
        self.targets = Targets(self.op)
        self.predictions: list[ir.Value] = []
        self.accuracy: list[tuple[ir.Value, ir.Value]] = []
        self.scores: list[ir.Value] = []
        self.sums: list[LabelledSum] = []
        self.files: list[Path] = []
        self.tensors = {value.name or "": value for value in defined(self.graph)}
        self.matcher = Matcher(self.tensors.values(), aliases)

    def build(self, request: _Request, position: int) -> LossTerm:
        with _blaming(request.name):
            if request.tensor is None:
                graph, read = load_user_graph(self.op.context, request.name, "the file")
                total, count = inline_loss(self.op, graph, self.aliases), None
                self.files += read
            else:
                total, count = self._built_in(request, request.tensor, position)
        # A quotient's gradient may be infinite, which would make every rule before it take its slow form.
        term = total if count is None else total * (1 / count)
        value = self.op.copy(term * float(request.settings["scale"])).value
        return (
            LossTerm(value, is_sum=request.tensor is not None)
            if count is None
            else LossTerm(value, count.value)
        )

    def distil(self, teacher: Teacher) -> list[LossTerm]:
        with _blaming(teacher.model, "--teacher"):
            terms = list(distillation_terms(self.op, teacher, self.reader, self.files))
        return [LossTerm(self.op.copy(total * (1 / count)).value, count.value) for total, count in terms]

    def _built_in(self, request: _Request, judged: ir.Value, position: int) -> tuple[Expr, Expr | None]:
        """The loss's total, and what to divide it by."""
        name, settings, tensor = request.name, request.settings, with_fixed_rank(self.op.wrap(judged))
        self.predictions.append(tensor.value)
        found = self._probabilities(judged, settings.get("probabilities"))
        mask = self._pooling_mask(tensor, settings) if settings["pool"] else self._mask(tensor, request)
        p = Prediction(
            name, str(judged.name), tensor, self.targets, self.tensors, found, settings["pool"], mask
        )
        term = LOSSES[name](p, **{key: settings[key] for key in defaults_of(LOSSES[name])})
        self.scores.append(term.scores.value)
        self.sums += [term.labelled] if term.labelled else []
        entry = self.targets.latest
        if request.seeks_logits and found is None and not self.reader.is_from_layer(judged):
            entry.setdefault("assumed_logits", []).append(position)
        if entry.get("holds") == "classes" and (labels := self._labels(judged, entry["classes"])):
            entry["labels"] = labels
        if term.accuracy is not None:
            right, counted = (x.cast(FLOAT).value for x in term.accuracy)
            self.accuracy.append((right, counted))
        if settings["reduction"] == "none":
            return term.entries(), None
        if settings["reduction"] == "batchmean":
            term = replace(term, count=p.examples(term.total.dtype))
        return term.total, None if settings["reduction"] == "sum" else self.op.Max(term.count, LEAST_COUNT)

    def _probabilities(self, tensor: ir.Value, stated: bool | None) -> Probabilities | None:
        found = None if stated is False else self.reader.probabilities(tensor)
        if stated and (found is None or found.is_partial or found.is_logarithm):
            return rounded("probabilities=true", tensor, is_categorical=True)
        return found

    def _labels(self, tensor: ir.Value, classes: int | None) -> list[Any]:
        """The model's own labels for the classes of its only scores, unless they are 0, 1, 2 and so on."""
        labels = declared_labels(self.graph)
        fit = (
            float_outputs(self.graph) == [tensor] and classes in (len(labels), None) and not self.has_new_head
        )
        return labels if fit and labels != list(range(len(labels))) else []

    def _mask(self, tensor: Expr, request: _Request) -> Mask | None:
        if (name := request.settings["mask"]) in (None, "none"):
            return None
        masks = self.matcher.match("mask", name, self.graph.inputs)
        if len(masks) != 1 or facts_of(masks[0]).containers or facts_of(masks[0]).dtype == ir.DataType.STRING:
            found = ", ".join(f"'{mask.name}' is {facts_of(mask)}" for mask in masks[:5])
            raise AutodiffError(f"mask names one tensor of numbers or booleans, but {found}.")
        # kl-div sums single entries, so its mask may leave out classes too.
        axis = {"ctc": 2, "kl-div": None}.get(request.name, request.settings.get("axis"))
        mask, class_axis = self.op.wrap(masks[0]), None if axis is None else axis % max(tensor.rank, 1)
        return laid_over(mask, tensor, matching_axes(mask, tensor, class_axis))

    def _pooling_mask(self, tensor: Expr, settings: dict[str, Any]) -> Mask | None:
        name = settings["mask"]
        if tensor.rank < 2:
            raise AutodiffError(
                f"pool needs [batch, tokens, ...], and '{tensor.value.name}' is {tensor.facts}."
            )
        if name == "none":
            return None
        masks = self.matcher.match("mask", name) if name else self._attention_masks()
        if len(masks) > 1 or any(facts_of(mask).rank != 2 for mask in masks):
            found = ", ".join(f"'{mask.name}' is {facts_of(mask)}" for mask in masks[:5])
            raise AutodiffError(
                f"pool needs one mask of shape [batch, tokens], but {found}. "
                "Name one with mask=NAME, or count every token with mask=none."
            )
        return laid_over(self.op.wrap(masks[0]), tensor, [0, 1], broadcasts=False) if masks else None

    def _attention_masks(self) -> list[ir.Value]:
        masks = mask_inputs(self.graph)
        usual = list(filter(is_attention_mask, masks))
        if masks and not usual:  # A padding mask, say, marks the tokens that do not count.
            raise AutodiffError(
                f"'{masks[0].name}' may be the attention mask. If it is nonzero at the tokens that count, "
                f"add mask={masks[0].name}, and otherwise mask=none."
            )
        return usual
