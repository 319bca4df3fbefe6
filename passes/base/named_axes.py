"""Input axes that share a name: what is assumed of them for speed, and the test of that at run time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import DOUBLE, FLOAT, INT64, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import rewire
from onnx_autodiff.compiler.shapes.axes import InputAxis, axes_in, axes_of
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.compiler.shapes.sizes import product, roughly
from onnx_autodiff.passes.base.results import Selection


def assume_equal_axes(context: Context, selection: Selection) -> bool:
    """Assume that an axis is not 1 where a gradient would be summed over it only in that case.

    Returns whether that is news, so that the facts have to be inferred again.
    """
    graph = context.model.graph
    doubtful = {x.first for value in graph.inputs for x in axes_of(value) if _broadcasts_to(x)}
    if not doubtful or not selection.wrt:
        return False
    context.forget_analyses()
    active = selection.active(context)
    found = doubtful.intersection(axes_in(*{size for x in active for size in facts_of(x).shape or ()}))
    for axis in [x for value in graph.inputs for x in axes_of(value) if x.first in found]:
        for other in axis.broadcasts_to:
            axis.assume_equal(other)
    return bool(found)


def _broadcasts_to(axis: InputAxis) -> list[InputAxis]:
    return [other for other in axis.broadcasts_to if other.first is not axis.first]


def guard_axes(context: Context) -> None:
    """Make a run fail where an assumption does not hold. ONNX has no assertion, but a Reshape can fail.

    So that no runtime drops the tests, they yield a 1 by which the smallest output is multiplied.
    """
    graph = context.model.graph
    op, output = Builder(context, prefix="axes"), _smallest_output(graph)
    ones = [one_if(op, holds, failure) for holds, failure in _assumptions(op, graph)] if output else []
    if output is None or not ones:
        return
    producer, facts = output.producer(), facts_of(output)
    assert producer is not None
    raw = op.placeholder(f"{output.name}/untested", facts).value
    producer = rewire(producer, producer.inputs, [raw if x is output else x for x in producer.outputs])
    one = functools.reduce(operator.mul, ones).cast(op.wrap(raw).dtype)
    op.append(ir.Node("", "Mul", [raw, one.value], outputs=[output]), [facts])
    producer.append(op.release())


def _assumptions(op: Builder, graph: ir.Graph) -> Iterator[tuple[Expr, str]]:
    """Yield the condition of each assumption, and what to say if it is false."""

    @functools.cache
    def measured(axis: InputAxis) -> Expr:
        # With facts of its own, or the builder would take the assumption for granted.
        node = ir.node("Shape", [axis.input], {"start": axis.index, "end": axis.index + 1})
        return op.append(node, [Facts(INT64, (1,))])[0]

    def complaint(axis: InputAxis, other: InputAxis) -> str:
        both = " and ".join(f"axis {x.index} of {x.input.name}" for x in (other, axis))
        return f"{both} are both named {axis.name} but differ in size"

    for axis in (x for value in graph.inputs for x in axes_of(value)):
        if axis.equals is not None:
            yield measured(axis).equals(measured(axis.first)), complaint(axis, axis.first)
        for other in _broadcasts_to(axis):
            yield measured(axis).equals(measured(other)) | measured(axis).equals(1), complaint(axis, other)


def one_if(op: Builder, holds: Expr, failure: str) -> Expr:
    """Return a 1 whose Reshape fails unless `holds`.

    The runtime's message has that node's name, `failure`.
    """
    with op.serving(failure):
        return op.Reshape(op.full(holds.cast(INT64), 1, FLOAT), [])


def _smallest_output(graph: ir.Graph) -> ir.Value | None:
    outputs = {x: facts_of(x) for x in graph.outputs if x.producer() is not None}
    entries = {
        x: math.inf if facts.shape is None else roughly(product(facts.shape))
        for x, facts in outputs.items()
        if facts.dtype in (FLOAT, DOUBLE, ir.DataType.FLOAT16) and not facts.containers
    }
    return min(entries, key=entries.__getitem__, default=None)
