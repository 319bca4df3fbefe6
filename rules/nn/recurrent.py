"""RNN, GRU and LSTM, as one Scan for each direction. Where the standard is vague, onnxruntime decides."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import call, decomposition
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import INT64, Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.nn.cells import CELLS, Cell, Layer, activation_functions, with_shape

# Whether each pass runs backwards in time.
_PASSES = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}


@decomposition(*CELLS)
def recurrent(
    op: Builder,
    node: ir.Node,
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    initial_h: Expr | None = None,
    initial_c: Expr | None = None,
    peepholes: Expr | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    **variant: Any,
) -> list[Expr]:
    if direction not in _PASSES:
        raise Unsupported(f"direction={direction!r} is not in the standard")
    passes = _PASSES[direction]
    functions = activation_functions(
        node.op_type, len(passes), activations, activation_alpha, activation_beta
    )
    x = _time_first(x, layout)
    hidden = hidden_size or r.shape[2]
    running = None
    if lengths is not None:
        running = op.arange(x.shape[0]).unsqueeze([1, 2]) < with_shape(lengths.cast(INT64), x.shape[1], 1)
        # Padding may hold anything, and NaN would reach the weights' gradients.
        x = op.where(running, x, 0)
    results = []
    for i, backwards in enumerate(passes):
        own = functools.partial(_of_pass, index=i, count=len(passes))
        extras = [None if given is None else own(given) for given in (b, peepholes)]
        cell = call(
            CELLS[node.op_type], [Layer(x, hidden, functions[i], clip, own(w), own(r), *extras)], variant
        )
        states = [
            op.full([x.shape[1], hidden], 0, x.dtype)
            if start is None
            else with_shape(own(_time_first(start, layout)), x.shape[1], hidden)
            for start in (initial_h, initial_c)[: 1 + (node.op_type == "LSTM")]
        ]
        results.append(_run(cell, states, running, backwards))
    ys, *finals = zip(*results, strict=True)
    y = op.concat([part.unsqueeze(1) for part in ys], 1)
    lasts = [op.concat([part.unsqueeze(layout) for part in parts], layout) for parts in finals]
    return [y.move_axis(2, 0) if layout else y, *lasts]


def _time_first(x: Expr, layout: int) -> Expr:
    """Return `x` with time as axis 0. The Transpose also tells the rank where that is unknown."""
    return x.op.Transpose(x, perm=[layout, 1 - layout, 2]) if layout or x.facts.shape is None else x


def _of_pass(x: Expr, index: int, count: int) -> Expr:
    return (x if count == 1 else x.op.multi("Split", count, x, [1] * count)[index]).squeeze(0)


def _run(cell: Cell, initial: list[Expr], running: Expr | None, backwards: int) -> list[Expr]:
    """Return all hidden states, and then the final states."""
    op = initial[0].op
    scanned = [*cell.projections, *([] if running is None else [running])]

    def step(states: list[Expr], slices: list[Expr]) -> control_flow.Step:
        following = cell.step(*slices[: len(cell.projections)], *states)
        if running is not None:
            following = [op.where(slices[-1], new, old) for new, old in zip(following, states, strict=True)]
        return following, following[:1]

    order = [(0, backwards)]
    finals, (y,) = control_flow.scan(op, initial, scanned, step, inputs=order * len(scanned), outputs=order)
    if running is None:
        return [y, *finals]
    # A sequence of length 0 ends in zeros, and not in its initial state.
    started = running.take(0).cast(y.dtype)
    return [y * running.cast(y.dtype), *(final * started for final in finals)]
