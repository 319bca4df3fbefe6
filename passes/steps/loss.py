"""Attaches the losses of `--loss` to the model, and makes their sum its output `loss`."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.expr import DOUBLE, FLOAT, Expr
from onnx_autodiff.compiler.graphs import defined
from onnx_autodiff.compiler.shapes.facts import Facts, declare, facts_of
from onnx_autodiff.passes.annotate import annotate
from onnx_autodiff.passes.choosing.aliases import find_aliases
from onnx_autodiff.passes.choosing.matching import Matcher
from onnx_autodiff.passes.choosing.selection import float_outputs
from onnx_autodiff.passes.job import Job, LossTerm
from onnx_autodiff.passes.steps.own_loss import inline_loss
from onnx_autodiff.training.losses import LOSSES
from onnx_autodiff.training.prediction import LEAST_COUNT, Prediction
from onnx_autodiff.training.settings import defaults_of, parse_settings, split_name
from onnx_autodiff.training.targets import Targets

# The keys that every built-in loss takes.
_SHARED = {"of": None, "scale": 1.0, "reduction": "mean", "pool": None, "mask": None}
_ATTENTION_MASK = re.compile(r"((attention|attn|input)_)?mask", re.IGNORECASE)


def attach_losses(job: Job) -> None:
    if not job.options.loss:
        return
    graph, before = job.model.graph, set(defined(job.model.graph))
    job.aliases = find_aliases(job.model) | job.aliases
    job.manifest.loss = job.context.names.fresh("loss")
    losses = _Losses(job)
    job.loss_terms = [losses.build(text) for text in job.options.loss]
    terms = [losses.op.wrap(term.value) for term in job.loss_terms]
    dtype = DOUBLE if any(term.dtype == DOUBLE for term in terms) else FLOAT
    first, *others = (term.cast(dtype) for term in terms)
    output = losses.op.copy(sum(others, first)).value
    output.name = job.manifest.loss
    graph.outputs.append(declare(output, Facts(dtype, ())))
    job.loss_tensors = set(defined(graph)) - before
    annotate(job)


class _Losses:
    def __init__(self, job: Job) -> None:
        self.job, self.graph = job, job.model.graph
        self.op = Builder(job.context, self.graph, prefix="loss")
        self.targets = Targets(self.op, job.manifest)
        self.tensors = {value.name or "": value for value in defined(self.graph)}
        self.matcher = Matcher(self.tensors.values(), job.aliases)

    def build(self, text: str) -> LossTerm:
        path, *rest = re.split(r",(?=\s*\w+\s*=)", text, maxsplit=1)
        is_file = "." in path or os.sep in path
        if is_file:
            name, settings, keys = path, "".join(rest), {"scale": _SHARED["scale"]}
        else:
            name, settings = split_name("--loss", text, LOSSES)
            keys = _SHARED | defaults_of(LOSSES[name])
        chosen = parse_settings(f"--loss {name}", settings, keys)
        try:
            total, count = (
                (inline_loss(self.job, self.op, path), None) if is_file else self._built_in(name, chosen)
            )
        except AutodiffError as error:
            raise type(error)(f"--loss {name}: {error}") from error
        # A quotient's gradient may be infinite, which would make every rule before it take its slow form.
        term = total if count is None else total * (1 / count)
        value = self.op.copy(term * float(chosen["scale"])).value
        return LossTerm(value, is_sum=not is_file) if count is None else LossTerm(value, count.value)

    def _built_in(self, name: str, settings: dict[str, Any]) -> tuple[Expr, Expr | None]:
        """The loss's total, and what to divide it by."""
        reductions = ("mean", "sum", "batchmean") if name == "kl-div" else ("mean", "sum")
        if (reduction := settings["reduction"]) not in reductions:
            raise UsageError(f"reduction is {' or '.join(reductions)}, not '{reduction}'.")
        tensor = self.op.wrap(self._judged(settings["of"]))
        self.job.pinned.append(tensor.value)
        mask = self._mask(tensor, settings["pool"], settings["mask"])
        prediction = Prediction(name, tensor, self.targets, self.tensors, settings["pool"], mask)
        term = LOSSES[name](prediction, **{key: settings[key] for key in defaults_of(LOSSES[name])})
        if term.accuracy is not None:
            right, counted = (x.cast(FLOAT).value for x in term.accuracy)
            self.job.accuracy.append((right, counted))
        if reduction == "batchmean":
            term = replace(term, count=self.op.tensor(tensor.shape[0], term.total.dtype))
        return term.total, None if reduction == "sum" else self.op.Max(term.count, LEAST_COUNT)

    def _judged(self, pattern: str | None) -> ir.Value:
        patterns = self.job.options.of if pattern is None else [pattern]
        outputs = float_outputs(self.graph)
        found = self.matcher.match_all("of", patterns, outputs) if patterns else outputs
        if len(found) != 1:
            listed = ", ".join(f"'{value.name}'" for value in found[:5])
            problem = f"it could be about any of {listed}" if found else "the model has no float output"
            raise AutodiffError(f"{problem}. Name one tensor with of=NAME.")
        facts = facts_of(found[0])
        if facts.containers or facts.dtype is None or not facts.dtype.is_floating_point():
            raise AutodiffError(f"'{found[0].name}' is {facts}. Name a float tensor with of=NAME.")
        return found[0]

    def _mask(self, tensor: Expr, pool: str | None, name: str | None) -> Expr | None:
        if pool not in (None, "mean", "first"):
            raise UsageError(f"pool is mean or first, not '{pool}'.")
        if pool is None and name is not None:
            raise UsageError("mask only serves pool. Add pool=mean or pool=first.")
        if pool is not None and tensor.rank < 2:
            raise AutodiffError(
                f"pool needs [batch, tokens, ...], and '{tensor.value.name}' is {tensor.facts}."
            )
        if pool is None or name == "none":
            return None
        masks = self.matcher.match("mask", name) if name else self._attention_masks()
        if len(masks) > 1 or any(facts_of(mask).rank != 2 for mask in masks):
            found = ", ".join(f"'{mask.name}' is {facts_of(mask)}" for mask in masks[:5])
            raise AutodiffError(
                f"pool needs one mask of shape [batch, tokens], but {found}. "
                "Name one with mask=NAME, or count every token with mask=none."
            )
        return self.op.wrap(masks[0]) if masks else None

    def _attention_masks(self) -> list[ir.Value]:
        masks = [x for x in self.graph.inputs if "mask" in str(x.name).lower() and not x.is_initializer()]
        usual = [x for x in masks if _ATTENTION_MASK.fullmatch(str(x.name))]
        if masks and not usual:  # A padding mask, say, marks the tokens that do not count.
            raise AutodiffError(
                f"'{masks[0].name}' may be the attention mask. If it is nonzero at the tokens that count, "
                f"add mask={masks[0].name}, and otherwise mask=none."
            )
        return usual
