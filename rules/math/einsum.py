"""Einsum, as diagonals, sums and matrix products, taken from left to right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr, prod
from onnx_autodiff.compiler.errors import Unsupported


class Term(NamedTuple):
    """A tensor with a label for each axis: a letter or, under the ellipsis, its distance from the end."""

    tensor: Expr
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Expr:
        return self.tensor.transpose(map(self.labels.index, labels))

    def summed(self, kept: Collection[str]) -> Term:
        gone = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return Term(self.tensor.sum(gone), [label for label in self.labels if label in kept])


@decomposition("Einsum")
def einsum(op: Builder, node: ir.Node, *operands: Expr, equation: str) -> Expr:
    terms, output = _parse(equation, operands)
    terms = [_diagonal(term) for term in terms]
    result = terms[0]
    for i, term in enumerate(terms[1:], 1):
        result = _product(
            result, term, {*output, *(label for later in terms[i + 1 :] for label in later.labels)}
        )
    return result.summed(output).ordered(output)


def _parse(equation: str, operands: Sequence[Expr]) -> tuple[list[Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(left.split(",")) != len(operands):
        raise Unsupported(f"the equation '{equation}' does not have {len(operands)} operands")
    terms = [_term(text, x) for text, x in zip(left.split(","), operands, strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    output = _labels(right, sum(label.isdigit() for label in counts))
    if len(counts.keys() & output) != len(output):
        raise Unsupported(f"the output of '{equation}' repeats a label, or has one that no operand has")
    return terms, output


def _term(text: str, x: Expr) -> Term:
    if x.facts.shape is None and "..." not in text:
        x = x.reshape(x.op.pack([x.shape_tensor.take(axis) for axis in range(len(text))]))
    labels = _labels(text, x.rank - len(text.replace("...", "")))
    if len(labels) != x.rank:
        raise Unsupported(f"'{text}' in its equation does not fit an operand of rank {x.rank}")
    return Term(x, labels)


def _labels(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, range(hidden if ellipsis else 0, 0, -1)), *after]


def _diagonal(term: Term) -> Term:
    """Return `term` with no label twice, by taking diagonals."""
    x, labels = term
    twice = next((label for label in labels if labels.count(label) > 1), None)
    if twice is None:
        return term
    pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
    rest = [axis for axis in range(x.rank) if axis not in pair]
    size = x.shape[pair[0]]
    flat = x.transpose([*rest, *pair]).reshape([*(x.shape[axis] for axis in rest), size * size])
    entries = flat.take(x.op.arange(size) * (size + 1), len(rest))
    return _diagonal(Term(entries, [*(labels[axis] for axis in rest), twice]))


def _product(a: Term, b: Term, kept: set[str]) -> Term:
    a, b = a.summed(kept.union(b.labels)), b.summed(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    a, b = _stretched(a, b, inner), _stretched(b, a, inner)
    left, right = _matrices(a, batch, rows, inner), _matrices(b, batch, inner, columns)
    product = left @ right if inner else left * right
    shape = [*product.shape[:-2], *a.sizes(rows), *b.sizes(columns)]
    return Term(product.reshape(shape), [*batch, *rows, *columns])


def _stretched(term: Term, other: Term, labels: Sequence[str]) -> Term:
    """Broadcast along `labels`, which MatMul does not do for the axis that it sums over."""
    op, wanted = term.tensor.op, dict(zip(labels, other.sizes(labels), strict=True))
    if list(map(op.size_of, term.sizes(labels))) == list(map(op.size_of, wanted.values())):
        return term
    return Term(term.tensor.expand([wanted.get(label, 1) for label in term.labels]), term.labels)


def _matrices(term: Term, batch: list[str], rows: list[str], columns: list[str]) -> Expr:
    shape = [*term.sizes(batch), prod(term.sizes(rows)), prod(term.sizes(columns))]
    return term.ordered([*batch, *rows, *columns]).reshape(shape)
