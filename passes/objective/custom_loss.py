"""Copies a loss of the user's own, `--loss FILE.onnx`, into the model."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr, widened
from onnx_autodiff.compiler.build.fixed_rank import with_fixed_rank
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import Names, defined
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.shapes.facts import Facts, declare, declared
from onnx_autodiff.compiler.shapes.sizes import Size, name_of, unknown
from onnx_autodiff.training.losses.targets import add_input


def inline_loss(op: Builder, graph: ir.Graph, aliases: Mapping[str, str]) -> Expr:
    """Return the loss. It reads the model's tensors by name, and its other inputs become the model's."""
    tensors = {value.name: value for value in defined(op.graph)}
    tensors = {alias: tensors[name] for name, alias in aliases.items()} | tensors
    arguments = {x: _fitted(op.wrap(tensors[x.name]), x) for x in graph.inputs if x.name in tensors}
    if not arguments:
        raise AutodiffError(
            f"none of its inputs ({_names(list(graph.inputs))}) is a tensor of the model. "
            f"Name one after an output ({_names(list(op.graph.outputs))})."
        )
    sizes = _named_sizes(op.graph, graph, arguments)
    arguments |= {x: _new_input(op, x, sizes) for x in graph.inputs if x not in arguments}
    if len(graph.outputs) != 1:
        raise AutodiffError(f"it has the outputs {_names(list(graph.outputs))}. Keep the loss alone.")
    (result,) = op.inline(graph, arguments, infer=True)
    assert result is not None
    several = math.prod(size for size in result.facts.shape or () if isinstance(size, int)) != 1
    if several or any(map(name_of, result.facts.shape or ())) or not result.dtype.is_floating_point():
        raise AutodiffError(
            f"its output '{graph.outputs[0].name}' is {result.facts}, and a loss is one float. "
            "End it with a ReduceMean."
        )
    return widened(result).reshape([])


def _names(values: list[ir.Value]) -> str:
    return quoted(value.name for value in values)


def _fitted(x: Expr, port: ir.Value) -> Expr:
    """The model's tensor, in the float type that the file asks for."""
    x, wanted = with_fixed_rank(x), declared(port)
    if wanted.dtype is not None and wanted.dtype.is_floating_point() and x.dtype.is_floating_point():
        x = x.cast(wanted.dtype)
    if x.facts.contradicts(wanted):
        raise AutodiffError(
            f"it takes '{port.name}' as {declared(port, unknown)}, and the model has {x.facts}. "
            "Make them agree."
        )
    return x


def _named_sizes(
    ours: ir.Graph, graph: ir.Graph, arguments: dict[ir.Value, Expr]
) -> dict[str | None, Dim | str]:
    """What the file's names for sizes stand for: a size of the model, or a name that the model lacks."""
    taken = Names(name_of(n) for x in (*ours.inputs, *ours.outputs) for n in _sizes(x))
    sizes: dict[str | None, Dim | str] = {}
    for port, x in arguments.items():
        if x.facts.shape is not None and not x.facts.containers:
            sizes |= {name: x.shape[i] for i, n in enumerate(_sizes(port)) if (name := name_of(n))}
    for name in (name_of(n) for port in graph.inputs for n in _sizes(port)):
        if name and name not in sizes:
            sizes[name] = taken.fresh(name)
    return sizes


def _sizes(value: ir.Value) -> tuple[Size, ...]:
    return declared(value, unknown).shape or ()


def _new_input(op: Builder, port: ir.Value, sizes: dict[str | None, Dim | str]) -> Expr:
    facts, name = declared(port), port.name or ""
    if facts.dtype is None or facts.containers:
        raise AutodiffError(f"its input '{name}' would become an input of the model. Declare it as a tensor.")
    if facts.shape is None:
        x = op.placeholder(name, Facts(facts.dtype))
        op.graph.inputs.append(declare(x.value, x.facts))
        return x
    shape = [n if isinstance(n, int) else sizes.get(name_of(n)) for n in _sizes(port)]
    return add_input(op, name, facts.dtype, shape)
