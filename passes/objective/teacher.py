"""Knowledge distillation: `--teacher` copies a frozen model in, and adds the distance to its outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr, widened
from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.graph.graphs import prune
from onnx_autodiff.compiler.hub.location import locate
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.shapes.facts import declared, facts_of
from onnx_autodiff.passes.normalise.user_graphs import load_user_graph
from onnx_autodiff.passes.objective.probabilities import Reader
from onnx_autodiff.passes.objective.selection import float_outputs
from onnx_autodiff.training.losses.masks import count_kept, laid_over, matching_axes
from onnx_autodiff.training.losses.prediction import LEAST_COUNT
from onnx_autodiff.training.settings import parse_settings

_CACHE = re.compile(r"(.*[./:])?(past|present)([_.\d]|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Teacher:
    model: str
    temperature: float
    scale: float
    # The input that is 0 at the positions that do not count.
    mask: str | None
    # Where the classes of logits lie. 0 is the batch, and stands for none given.
    axis: int

    @classmethod
    def parse(cls, text: str) -> Teacher:
        model, *given = re.split(r",(?=\s*\w+\s*=)", text, maxsplit=1)
        settings = parse_settings(
            "--teacher", "".join(given), {"temperature": 1.0, "scale": 1.0, "mask": None, "axis": 0}
        )
        if settings["temperature"] <= 0:
            raise UsageError(f"--teacher temperature must be above 0, not {settings['temperature']:g}.")
        return cls(model, **settings)


def distillation_terms(
    op: Builder, teacher: Teacher, reader: Reader, files: list[Path]
) -> Iterator[tuple[Expr, Expr]]:
    """Yield a total and its count for each output that both models have. `files` gains the teacher's."""
    graph, read = load_user_graph(op.context, locate(teacher.model).file, "the teacher")
    files += read
    pairs = _paired_outputs(op, graph)
    graph.outputs[:] = pairs.values()
    prune(graph)
    arguments = {port: _argument(op, port, graph) for port in graph.inputs if port.uses()}
    with op.serving("teacher"):
        targets = op.inline(graph, arguments, infer=True)
    for output, target in zip(pairs, targets, strict=True):
        assert target is not None
        student = op.wrap(output)
        with op.serving(f"teacher/{output.name}/has_another_shape"):
            # Broadcasting would hide a difference.
            same = op.Shape(target).equals(op.Shape(student)).cast(INT64)
            checked = op.Reshape(target, op.Shape(student) * same, allowzero=1).shaped_as(student)
        if str(output.name).endswith("logits"):
            order = _classes_last(student, teacher.axis)
            log_q, log_p = (
                _log_probabilities(x, reader, source.value, order, teacher.temperature)
                for x, source in ((student, student), (checked, target))
            )
            student = student.transpose(order)
            p = op.Exp(log_p)
            entries = (p * op.where(p > 0, log_p - log_q, 0)).sum(-1, keepdims=True) * teacher.temperature**2
        else:
            entries = (widened(student) - checked.cast(widened(student).dtype)) ** 2
        kept = _kept(op, teacher.mask, student)
        total = (entries if kept is None else op.where(kept, entries, 0)).sum()
        count = op.Size(entries) if kept is None else count_kept(kept, entries)
        yield total * teacher.scale, op.Max(count.cast(total.dtype), LEAST_COUNT)


def _paired_outputs(op: Builder, graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Pair them by name, or else the only one of each. A cache is no result."""
    ours = [x for x in float_outputs(op.graph) if not _CACHE.match(str(x.name))]
    theirs = {
        x.name: x
        for x in graph.outputs
        if x.dtype is not None and x.dtype.is_floating_point() and not _CACHE.match(str(x.name))
    }
    pairs = {x: theirs[x.name] for x in ours if x.name in theirs}
    if not pairs and len(ours) == len(theirs) == 1:
        pairs = dict(zip(ours, theirs.values(), strict=True))
    if not pairs:
        raise AutodiffError(
            f"it has the outputs {quoted(theirs)}, and the model {quoted(x.name for x in ours)}. "
            "Give the outputs to compare the same names."
        )
    unlike = {
        x: f"its '{y.name}' is {declared(y)}, and the model's is {facts_of(x)}"
        for x, y in pairs.items()
        if replace(declared(y), dtype=None).contradicts(facts_of(x))
    }
    if len(unlike) == len(pairs):
        raise AutodiffError(f"{next(iter(unlike.values()))}. Use a teacher with outputs of the same shape.")
    for reason in unlike.values():
        op.context.warn(f"One output is not compared with the teacher's: {reason}")
    return {x: y for x, y in pairs.items() if x not in unlike}


def _argument(op: Builder, port: ir.Value, teacher: ir.Graph) -> Expr:
    """The model's input of that name. What only the teacher takes is filled in, if it follows from tokens."""
    name, wanted = str(port.name), declared(port)
    ours = {x.name: op.wrap(x) for x in op.graph.inputs if not x.is_initializer()}
    x = next(iter(ours.values())) if len(ours) == len(teacher.inputs) == 1 else ours.get(name)
    assert wanted.dtype is not None
    if x is not None and not replace(wanted, dtype=None).contradicts(x.facts):
        return x.cast(wanted.dtype)
    ids, sizes = ours.get("input_ids"), wanted.shape or ()
    if x is None and ids is not None:
        mask = ours["attention_mask"] if "attention_mask" in ours else op.full(ids.shape, 1, INT64)
        if name == "attention_mask":
            return mask.cast(wanted.dtype)
        if name == "token_type_ids":
            return op.zeros_like(ids, wanted.dtype)
        if name == "position_ids":
            return op.Max(op.CumSum(mask.cast(INT64), 1) - 1, 0).cast(wanted.dtype)
        if name == "use_cache_branch":
            return op.full([1], 0, wanted.dtype)
    if ids is not None and _CACHE.match(name) and len(sizes) == 4:
        # The builder leaves the width of a key open. The model's own is the only one to go by.
        caches = [x.shape[3] for key, x in ours.items() if _CACHE.match(str(key)) and x.rank == 4]
        widths: list[Dim] = [sizes[3]] if isinstance(sizes[3], int) else caches
        if isinstance(sizes[1], int) and widths:
            return op.full([ids.shape[0], sizes[1], 0, widths[0]], 0, wanted.dtype)
    found = "has no such input" if x is None else f"takes {x.facts}"
    raise AutodiffError(f"it takes '{name}' as {wanted}, and the model {found}. Give both the same inputs.")


def _classes_last(logits: Expr, axis: int) -> list[int]:
    """Return the order of axes that puts them there."""
    rank, sizes = logits.rank, logits.facts.shape or ()
    if not axis and (rank > 3 or (rank == 3 and isinstance(sizes[1], int) > isinstance(sizes[2], int))):
        raise AutodiffError(
            f"'{logits.value.name}' is {logits.facts}. Say where its classes lie: add ,axis=1 or ,axis=-1."
        )
    if axis and not -rank < axis < rank:
        raise AutodiffError(f"axis={axis} does not fit '{logits.value.name}', which is {logits.facts}.")
    return sorted(range(rank), key=lambda x: x == (axis or -1) % rank)


def _log_probabilities(
    x: Expr, reader: Reader, source: ir.Value, order: list[int], temperature: float
) -> Expr:
    op, found, is_lone = x.op, reader.probabilities(source), x.shape[order[-1]] == 1
    logits = widened(x) if found is None else (found.logit(op) if is_lone else found.log(op)).reshape_as(x)
    logits = logits.transpose(order)
    if is_lone:  # It stands for two classes.
        logits = op.concat([op.zeros_like(logits), logits], x.rank - 1)
    return op.LogSoftmax(logits * (1 / temperature), axis=-1)


def _kept(op: Builder, name: str | None, x: Expr) -> Expr | None:
    """An output without an axis of tokens counts whole."""
    if name in (None, "none"):
        return None
    masks = [op.wrap(port) for port in op.graph.inputs if port.name == name]
    if not masks:
        raise AutodiffError(f"mask names '{name}', which is no input of the model.")
    return (
        laid_over(masks[0], x, matching_axes(masks[0], x, x.rank - 1)).kept
        if x.rank > masks[0].rank
        else None
    )
