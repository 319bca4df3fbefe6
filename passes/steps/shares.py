"""Says how much each replica's loss counts, so that their weighted mean is the loss of the whole batch.

A lone mean is weighted by what it divides by, and a lone sum is added up. Several terms may each divide by
something else. Their sum is weighted by examples, and each term makes up for that with the batch's totals.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.expr import INT64, Expr
from onnx_autodiff.compiler.graphs import is_op, operands, prepend
from onnx_autodiff.compiler.replicas import Values, differing_values
from onnx_autodiff.compiler.shapes.facts import Facts, declare, facts_of
from onnx_autodiff.passes.job import Job, LossTerm

FLOAT = ir.DataType.FLOAT
# Divides in place of a count of 0, where the total is 0 too.
LEAST_COUNT = 1e-12
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1")
_OF_LABELS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
_ASSUMED = (
    "Replicas take this loss for a mean over examples, so the result depends on their number if it is not"
)


def weigh_replicas(job: Job) -> None:
    if not job.options.replicated:
        return
    shares = _Shares(job)
    terms = job.loss_terms or [LossTerm(job.selection.of[0])]
    terms = [shares.understood(term) for term in terms if term.value in shares.differing]
    if len(job.loss_terms) > 1:
        for term in terms:
            shares.rescale(term)
        weight: ir.Value | None = shares.examples
    else:
        weight = shares.count_of(terms[0]) if terms else shares.examples
    job.manifest.reduce[job.manifest.loss] = None if weight is None else weight.name
    job.examples = shares.examples
    job.pinned += filter(None, [weight, shares.examples])
    job.context.forget_analyses()


class _Shares:
    def __init__(self, job: Job) -> None:
        self.job, self.graph = job, job.model.graph
        self.op = op = Builder(job.context, prefix="replica")
        data = [x for x in self.graph.inputs if not x.is_initializer() and x not in job.selection.wrt]
        self.differing = differing_values(job.model, data)
        self.trained = job.context.activity.varied(self.graph, job.selection.wrt)
        first = next((op.wrap(x) for x in data if facts_of(x).shape and not facts_of(x).containers), None)
        self.batch = None if first is None else op.size_of(first.shape[0])
        self.examples = self._named(op.tensor(1 if first is None else first.shape[0], FLOAT), "examples")
        prepend(self.graph, op.release())
        self._totals: dict[ir.Value, Expr] = {}

    def understood(self, term: LossTerm) -> LossTerm:
        """A loss that is not built in shows its kind by its last operators, or is taken for a mean."""
        if term.is_sum or term.count is not None:
            return term
        node = _last_reduction(term.value, self.differing)
        if self._is_sum(node):
            return replace(term, is_sum=True)
        count = None if node is None else self._divisor(node)
        if count is None:
            self.job.context.warn(_ASSUMED)
        self._insert_before(term.value)
        return replace(term, count=self.examples if count is None else count.value)

    def count_of(self, term: LossTerm) -> ir.Value | None:
        """What the term divides by, as a float32 scalar of its own."""
        if term.count is None or term.count is self.examples:
            return term.count
        count = self._named(self.op.wrap(term.count).cast(FLOAT).reshape([]), "loss_count")
        self._insert_before(term.value)
        return count

    def rescale(self, term: LossTerm) -> None:
        if term.count is self.examples:
            return
        op, count, source = self.op, self.count_of(term), term.value.producer()
        assert source is not None
        factor = self._total(self.examples) / op.Max(op.wrap(self.examples), 1)
        if count is not None:
            factor *= op.wrap(count) / self._total(count)
        value = op.wrap(operands(source)[0])
        source.replace_input_with(0, (value * factor.cast(value.dtype)).value)
        self._insert_before(term.value)

    def _total(self, count: ir.Value) -> Expr:
        """The sum of `count` over the replicas if that is fed, and otherwise `count` itself."""
        if count not in self._totals:
            fed = self.op.placeholder(f"{count.name}_total", Facts(FLOAT, ()))
            fed.value.const_value = ir.tensor(0.0, FLOAT)
            self.graph.inputs.append(declare(fed.value, fed.facts))
            self.graph.register_initializer(fed.value)
            self.job.manifest.totals[count.name or ""] = fed.value.name or ""
            self.job.pinned.append(count)
            self._totals[count] = self.op.Max(self.op.wrap(count), fed, LEAST_COUNT)
        return self._totals[count]

    def _is_sum(self, node: ir.Node | None) -> bool:
        """A sum over anything but examples may hold a part, such as a penalty, that every replica has."""
        if node is None or is_op(node, *_OF_LABELS):
            return node is not None and node.attributes.get_string("reduction", "mean") == "sum"
        shape = facts_of(node.inputs[0]).shape if is_op(node, *_SUMS) and node.inputs[0] else None
        return shape is not None and shape[:1] == (self.batch,)

    def _divisor(self, node: ir.Node) -> Expr | None:
        inputs = [self.op.wrap(x) for x in node.inputs if x is not None]
        if is_op(node, "ReduceMean"):
            return self.op.Size(inputs[0])
        if is_op(node, *_OF_LABELS):
            return _counted_labels(node, *inputs[1:])
        if is_op(node, "Div") and inputs[1].value not in self.trained:
            return inputs[1] if self._is_sum(_last_reduction(inputs[0].value, self.differing)) else None
        return None

    def _named(self, x: Expr, name: str) -> ir.Value:
        value = self.op.copy(x).value
        value.name = self.job.context.names.fresh(name)
        return value

    def _insert_before(self, value: ir.Value) -> None:
        producer = value.producer()
        assert producer is not None
        producer.prepend(self.op.release())


def _last_reduction(value: ir.Value, differing: Values) -> ir.Node | None:
    """The node that makes a scalar, behind those that only pass it on or multiply it by a shared number."""
    while (node := value.producer()) is not None:
        varying = [x for x in operands(node) if x in differing]
        is_first = bool(varying) and varying[0] is operands(node)[0]
        passes_on = is_op(node, "Identity", "Cast", "Neg", "Reshape", "Squeeze", "Unsqueeze") and is_first
        scales = len(varying) == 1 and (is_op(node, "Mul") or (is_op(node, "Div") and is_first))
        if not (passes_on or scales):
            return node
        value = varying[0]
    return None


def _counted_labels(node: ir.Node, labels: Expr, weights: Expr | None = None) -> Expr:
    ignored = node.attributes.get_int("ignore_index")
    counts = labels.equals(labels) if ignored is None else ~labels.equals(ignored)
    shares = counts.cast(FLOAT)
    if weights is not None:
        shares *= weights.take(labels.cast(INT64) * counts.cast(INT64)).cast(FLOAT)
    return shares.sum()
