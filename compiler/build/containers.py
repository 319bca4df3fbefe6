"""Gradients of sequences and optionals.

A sequence's gradient is a sequence of the same length and shapes. An optional's gradient is the gradient
of what it holds, and a placeholder that nothing reads where it holds nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Expr


def map_sequences(function: Callable[..., Expr], *sequences: Expr) -> Expr:
    """Apply `function`, which must keep type and shape, to the tensors at each position."""
    first = sequences[0]
    op = first.op

    def step(index: Expr, results: list[Expr]) -> control_flow.Step:
        tensor = function(*(op.SequenceAt(sequence, index) for sequence in sequences))
        return [op.SequenceInsert(results[0], tensor)], []

    (result,), _ = control_flow.loop(
        op, op.SequenceLength(first), [op.SequenceEmpty(dtype=first.dtype)], step
    )
    return replace(result, facts=first.facts)


def add_containers(gradients: Sequence[Expr]) -> Expr:
    return map_sequences(gradients[0].op.Sum, *gradients)


def zero_container(x: Expr) -> Expr:
    op = x.op
    if x.facts.containers[0] == "sequence":
        return map_sequences(op.zeros_like, x)
    holds_sequence = len(x.facts.containers) > 1

    def filled() -> list[Expr]:
        content = op.OptionalGetElement(x)
        return [zero_container(content) if holds_sequence else op.zeros_like(content)]

    def vacant() -> list[Expr]:
        if holds_sequence:
            return [op.SequenceEmpty(dtype=x.dtype)]
        # onnxruntime holds an output to the sizes that it has inferred.
        return [op.full([n if isinstance(n, int) else 0 for n in x.facts.shape or ()], 0, x.dtype)]

    return control_flow.branch(op, op.OptionalHasElement(x), filled, vacant)[0]
