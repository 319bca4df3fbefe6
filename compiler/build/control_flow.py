"""If, Loop and Scan nodes from Python functions that build their graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.shapes import sizes
from onnx_autodiff.compiler.shapes.facts import Facts, common, declare, with_symbolic_data
from onnx_autodiff.compiler.shapes.inference import outside
from onnx_autodiff.compiler.shapes.sequences import mixed

# What one iteration returns: the next carried values, and the values to stack.
Step = tuple[Sequence[Expr], Sequence[Expr]]
ScanStep = Callable[[list[Expr], list[Expr]], Step]


def branch(
    op: Builder, condition: Expr, then: Callable[[], Sequence[Expr]], otherwise: Callable[[], Sequence[Expr]]
) -> list[Expr]:
    attributes, results = [], []
    for name, build in ("then_branch", then), ("else_branch", otherwise):
        with op.scope(name) as graph:
            results.append(_finish(op, [], build()))
        attributes.append(ir.AttrGraph(name, graph))
    facts = [common(alternatives) for alternatives in zip(*results, strict=True)]
    return op.append(ir.Node("", "If", [condition.value], attributes, num_outputs=len(facts)), facts)


def loop(
    op: Builder,
    trips: Dim,
    initial: Sequence[Expr],
    step: Callable[[Expr, list[Expr]], Step],
    carried: Sequence[Facts] | None = None,
) -> tuple[list[Expr], list[Expr]]:
    """Emit a Loop of `step(index, carried values)`, and return the final carried values and the stacks.

    A carried tensor must keep its shape, unless `carried` gives facts that hold in every iteration.
    After no iteration, a stack's dynamic sizes are 0.
    """
    limit, start, entered = op.tensor(trips), op.constant(True), sizes.now()
    with op.scope("body") as graph:
        index = op.placeholder("index", with_symbolic_data(Facts(INT64, ())))
        running = op.placeholder("running", Facts(ir.DataType.BOOL, ()))
        states = [op.placeholder("state", x) for x in carried or [_any_iteration(x.facts) for x in initial]]
        following, stacked = step(index, states)
        results = _finish(op, [index, running, *states], [running, *following, *stacked])[1:]
    finals = [
        outside(mixed([start_value.facts, end]) if end.containers else state.facts, entered)
        for start_value, state, end in zip(initial, states, results, strict=False)
    ]
    stacks = [_static_only(facts).with_axis(0, op.size_of(trips)) for facts in results[len(states) :]]
    inputs = [x.value for x in (limit, start, *initial)]
    node = ir.Node("", "Loop", inputs, [ir.AttrGraph("body", graph)], num_outputs=len(results))
    outputs = op.append(node, [*finals, *stacks])
    return outputs[: len(states)], outputs[len(states) :]


def scan(
    op: Builder,
    initial: Sequence[Expr],
    scanned: Sequence[Expr],
    step: ScanStep,
    *,
    inputs: Sequence[tuple[int, int]] = (),
    outputs: Sequence[tuple[int, int]] = (),
) -> tuple[list[Expr], list[Expr]]:
    """Emit a Scan of `step(carried values, slices)` along `scanned`, which must not be empty.

    `inputs` and `outputs` give each tensor's axis and direction (1 is backwards); the default is (0, 0).
    """
    axes = [axis for axis, _ in inputs] or [0] * len(scanned)
    entered = sizes.now()
    with op.scope("body") as graph:
        states = [op.placeholder("state", x.facts.without_data()) for x in initial]
        slices = [
            op.placeholder("slice", x.facts.without_axis(axis)) for x, axis in zip(scanned, axes, strict=True)
        ]
        following, stacked = step(states, slices)
        results = _finish(op, [*states, *slices], [*following, *stacked])[len(states) :]
    length = scanned[0].facts.shape[axes[0]] if scanned[0].facts.shape else sizes.unknown()
    # What inference would note, so that a Scan in a surrogate's formula can be differentiated at once.
    graph.meta.update(entered=entered, trips=length)
    layout = outputs or [(0, 0)] * len(results)
    stacks = [
        outside(facts, entered).with_axis(axis, length)
        for facts, (axis, _) in zip(results, layout, strict=True)
    ]
    attributes = [ir.AttrGraph("body", graph), ir.AttrInt64("num_scan_inputs", len(scanned))]
    for side, pairs in ("input", inputs), ("output", outputs):
        for what, numbers in zip(("axes", "directions"), zip(*pairs, strict=True), strict=False):
            attributes += [ir.AttrInt64s(f"scan_{side}_{what}", numbers)] if any(numbers) else []
    facts = [*(state.facts for state in states), *stacks]
    node = ir.Node("", "Scan", [x.value for x in (*initial, *scanned)], attributes, num_outputs=len(facts))
    found = op.append(node, facts)
    return found[: len(states)], found[len(states) :]


def add_output(op: Builder, x: Expr) -> ir.Value:
    """Return `x` from the current graph.

    onnxruntime cannot return an input or a capture, and returns garbage for a value that is listed twice.
    """
    output = op.copy(x)
    op.graph.outputs.append(declare_numbers(output.value, x.facts))
    return output.value


def declare_numbers(value: ir.Value, facts: Facts) -> ir.Value:
    """Declare a subgraph's port. Sizes stay unnamed, because onnxruntime reuses buffers by those names."""
    return declare(value, replace(facts, shape=None) if facts.containers else facts, lambda _: None)


def _finish(op: Builder, inputs: Sequence[Expr], outputs: Sequence[Expr]) -> list[Facts]:
    op.graph.inputs.extend(declare_numbers(x.value, x.facts) for x in inputs)
    for x in outputs:
        add_output(op, x)
    return [x.facts.without_data() for x in outputs]


def _any_iteration(facts: Facts) -> Facts:
    return Facts(facts.dtype, containers=facts.containers) if facts.containers else facts.without_data()


def _static_only(facts: Facts) -> Facts:
    return Facts(
        facts.dtype, facts.shape and tuple(n if isinstance(n, int) else sizes.unknown() for n in facts.shape)
    )
