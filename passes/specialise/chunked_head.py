"""A language model's head and loss in a Loop over chunks of tokens, so that few logits exist at once.

Each iteration also takes its chunk's gradient, which the Loop's rule then only has to scale.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import carries_gradient
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import Grads, Rule
from onnx_autodiff.compiler.autodiff.reverse import backpropagate
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.shapes.sizes import unknown
from onnx_autodiff.passes.specialise.tokenwise import Packed

# With fewer classes, the logits are no larger than a layer's activations.
FEWEST_CHUNKED = 8192
# Fewer would spend a notable part of each product on packing the weight.
CHUNK = 128
# On the Loop. Its first result is the total, and the others are gradients.
CHUNKED = "autodiff.chunked"


def chunked_total(
    op: Builder,
    tokens: Mapping[ir.Value, Expr],
    shared: Sequence[ir.Value],
    varied: Collection[ir.Value],
    build: Callable[[Packed], Expr],
) -> Expr:
    """Return the sum of what `build` gives for each chunk of `tokens`, which are packed as [1, tokens, ...].

    `shared` is all else that it reads.
    """
    rows = [x for x in tokens if x in varied and carries_gradient(x)]
    weights = list(dict.fromkeys(x for x in shared if x in varied))
    starts = [op.constant(0, FLOAT), *(op.zeros_like(op.wrap(x)) for x in weights)]
    starts += [op.full([1, 0, *tokens[x].shape[2:]], 0, tokens[x].dtype) for x in rows]
    growing = [x.facts.without_axis(1).with_axis(1, unknown()) for x in starts[1 + len(weights) :]]

    def step(index: Expr, carried: list[Expr]) -> control_flow.Step:
        start = index * CHUNK
        chunk = Packed(lambda x: tokens[x.value].slice(1, start, start + CHUNK))
        wrt = [*weights, *(chunk.read(op, x).value for x in rows)]
        with op.scope("chunk") as graph:
            total = build(chunk)
        found = backpropagate(op, graph, wrt, {total.value: op.constant(1, FLOAT).value}, sparse=())
        parts = [op.wrap(total.value), *(found[x] for x in wrt)]
        sums = [x + part for x, part in zip(carried[: 1 + len(weights)], parts, strict=False)]
        return [
            *sums,
            *(op.concat(pair, 1) for pair in list(zip(carried, parts, strict=True))[len(sums) :]),
        ], []

    count = next(iter(tokens.values())).shape[1]
    facts = [*(x.facts.without_data() for x in starts[: 1 + len(weights)]), *growing]
    (total, *_), _ = control_flow.loop(op, (count + (CHUNK - 1)) // CHUNK, starts, step, facts)
    loop, sources = total.value.producer(), [*weights, *(tokens[x].value for x in rows)]
    assert loop is not None
    loop.metadata_props[CHUNKED] = "true"

    def rule(s: Site, gs: Sequence[Expr], *inputs: Expr, **attributes: Any) -> Grads:
        for number, value in enumerate(sources, 1):
            yield s.read(value), (s.output(number) * gs[0]).shaped_as(s.read(value))

    assert isinstance(op.context, Context)
    op.context.supply(loop, Rule(rule, multi_output=True, reduces=True))
    return total
