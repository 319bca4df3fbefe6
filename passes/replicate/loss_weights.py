"""Loss weights: how much each replica's loss counts, so that their weighted mean is the whole batch's.

A lone mean is weighted by what it divides by, and a lone sum is added up. Several terms may each divide by
something else. Their sum is weighted by examples, and each term makes up for that with the batch's totals.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.replicas import differing_values
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import operands, prepend
from onnx_autodiff.compiler.shapes.facts import Facts, declare
from onnx_autodiff.passes.base.results import LossTerm, LossWeights, Objective, Program, Selection
from onnx_autodiff.passes.replicate.loss_form import Reductions
from onnx_autodiff.training.losses.prediction import LEAST_COUNT

_ASSUMED = (
    "A loss of an unknown form is taken for a mean over examples. "
    "If it is none, the result depends on how a batch is split among replicas or runs"
)


def weigh_losses(program: Program, objective: Objective) -> LossWeights | None:
    """Return what weighs this replica's loss, or None without replicas."""
    if not program.context.options.replicated:
        return None
    weigher = _LossWeigher(program, objective.selection)
    terms = [weigher.with_reduction(term) for term in objective.terms if term.value in weigher.differing]
    if len(objective.terms) > 1:
        for term in terms:
            weigher.rescale(term)
        weight: ir.Value | None = weigher.examples
    else:
        weight = weigher.count_of(terms[0]) if terms else weigher.examples
    return LossWeights(weigher.examples, weight, weigher.fed_totals)


def data_inputs(program: Program, selection: Selection) -> list[ir.Value]:
    """Return the inputs of the forward model that replicas may be fed differently."""
    shared = {*selection.wrt, *program.statistics}
    return [x for x in program.context.model.graph.inputs if x not in shared]


class _LossWeigher:
    def __init__(self, program: Program, selection: Selection) -> None:
        context, data = program.context, data_inputs(program, selection)
        self.context, self.graph = context, context.model.graph
        self.op = op = Builder(context, prefix="replica")
        self.differing = differing_values(context.model, data)
        self.fed_totals: dict[ir.Value, ir.Value] = {}
        required = (op.wrap(x) for x in data if not x.is_initializer())
        firsts = [x.shape[0] for x in required if x.facts.shape and not x.facts.containers] or [1]
        # A recurrent state may have its batch on another axis. A target, which comes last, does not.
        batch = next((size for size in firsts if isinstance(size, Expr)), firsts[-1])
        self.examples = self._named(op.tensor(batch, FLOAT), "examples")
        prepend(self.graph, op.release())
        trained = context.activity.varied(self.graph, selection.wrt)
        self._reductions = Reductions(op, op.size_of(batch), self.differing, trained)
        self._totals: dict[ir.Value, Expr] = {}

    def with_reduction(self, term: LossTerm) -> LossTerm:
        """Return `term` marked as a sum or a mean.

        An unrecognised custom loss counts as a mean over examples.
        """
        if term.is_sum or term.count is not None:
            return term
        if self._reductions.is_sum(term.value):
            return replace(term, is_sum=True)
        count = self._reductions.count(term.value)
        if count is None:
            self.context.warn(_ASSUMED)
        self._insert_before(term.value)
        return replace(term, count=self.examples if count is None else count.value)

    def count_of(self, term: LossTerm) -> ir.Value | None:
        """Return what the term divides by, as a float32 scalar of its own."""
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
        value = op.wrap(operands(source)[0])
        if count is not None:
            factor *= op.wrap(count) / self._total(count)
            value = op.where(op.wrap(count) > 0, value, 0)  # A mean over nothing may be NaN.
        source.replace_input_with(0, (value * factor.cast(value.dtype)).value)
        self._insert_before(term.value)

    def _total(self, count: ir.Value) -> Expr:
        """Return the sum of `count` over the replicas if that is fed, and otherwise `count` itself."""
        if count not in self._totals:
            fed = self.op.placeholder(f"{count.name}_total", Facts(FLOAT, ()))
            fed.value.const_value = ir.tensor(0.0, FLOAT)
            self.graph.inputs.append(declare(fed.value, fed.facts))
            self.graph.register_initializer(fed.value)
            self.fed_totals[count] = fed.value
            self._totals[count] = self.op.Max(self.op.where(fed > 0, fed, self.op.wrap(count)), LEAST_COUNT)
        return self._totals[count]

    def _named(self, x: Expr, name: str) -> ir.Value:
        value = self.op.copy(x).value
        value.name = self.context.names.fresh(name)
        return value

    def _insert_before(self, value: ir.Value) -> None:
        producer = value.producer()
        assert producer is not None
        producer.prepend(self.op.release())
