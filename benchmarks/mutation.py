"""Mutation testing of the numerical check: break each rule in turn, and count the faults that it catches.

A mutant is one row of the sample table, compiled with one contribution of one rule, or the result of one
decomposition, multiplied by a wrong factor. It is caught if the check fails. Prints a Markdown table.
"""

import argparse
import gc
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from onnx_autodiff import differentiate
from onnx_autodiff.compiler.autodiff import context, registry, reverse
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.graph.graphs import operator_name
from onnx_autodiff.rules.ml.linear_models import Estimator
from onnx_autodiff.runtime.check.gradcheck import Request, gradcheck

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from mutation_rows import ROWS
from sampling import table
from support import manifest, normal, runner

FACTORS = {"sign": -1.0, "scale": 1.1}
# A mutant that moves no result by more than this fraction of its norm is the same model.
EQUIVALENT = 1e-5
# What docs/check.md promises for a small model.
TOLERANCE = 0.003
OUTCOMES = ("equivalent", "caught", "caught with inputs", "within tolerance", "missed")


@dataclass
class Mutator:
    """Lists the contributions that one compilation passes, and breaks the first visit to `target`."""

    target: str | None = None
    factor: float = 1.0
    locations: list[str] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)

    def compile(self, source: onnx.ModelProto, row) -> onnx.ModelProto:
        matchers = {name: [self._watched(x) for x in found] for name, found in registry.MATCHERS.items()}
        with (
            mock.patch.object(reverse, "call", self._rule),
            mock.patch.object(context.Context, "decompose", self._decomposition(context.Context.decompose)),
            mock.patch.object(Estimator, "outputs", self._estimator(Estimator.outputs)),
            mock.patch.dict(registry.MATCHERS, matchers),
            warnings.catch_warnings(action="ignore"),
        ):
            return differentiate(source, wrt=row.wrt, **row.options)

    def _visit(self, location: str, value):
        if location in self.locations:  # Two wrong signs in a row would cancel.
            return value
        self.locations.append(location)
        return multiplied(value, self.factor) if location == self.target else value

    def _rule(self, function, arguments, keywords):
        site = arguments[0]
        is_call = site.node.op_identifier() in site.context.model.functions
        operator = context.CALL if is_call else operator_name(site.node)
        self.reached.add(f"rule {operator}")
        for number, (x, result) in enumerate(registry.call(function, arguments, keywords), 1):
            location = f"{operator}: {function.__name__} #{number}"
            if not site.needs(x):
                yield x, result
            elif isinstance(result, registry.Selected):
                yield x, result._replace(gradient=self._visit(location, result.gradient))
            else:
                yield x, self._visit(location, result)

    def _decomposition(self, original):
        def decompose(compilation, op, node, inputs):
            results = original(compilation, op, node, inputs)
            return results and self._decomposed(node, results)

        return decompose

    def _estimator(self, original):
        return lambda entry, op, node, *rest: self._decomposed(node, original(entry, op, node, *rest))

    def _decomposed(self, node, results: list) -> list:
        self.reached.add(f"decomposition {operator_name(node)}")
        return [
            self._visit(f"{operator_name(node)}: decomposition #{number}", y)
            if y is not None and y.dtype.is_floating_point()
            else y
            for number, y in enumerate(results, 1)
        ]

    def _watched(self, matcher):
        def match(node):
            if (composite := matcher(node)) is not None:
                self.reached.add(f"pattern {matcher.__name__}")
            return composite

        return match


def multiplied(x: Expr, factor: float) -> Expr:
    """Return a tensor, an optional one, or each tensor of a sequence, times `factor`."""
    op = x.op
    if not x.facts.containers:
        return x * factor
    if x.facts.containers[0] == "optional":
        return op.Optional(multiplied(op.OptionalGetElement(x), factor))

    def step(index, states):
        return [op.SequenceInsert(states[0], op.SequenceAt(x, index) * factor)], []

    return control_flow.loop(op, op.SequenceLength(x), [op.SequenceEmpty(dtype=x.dtype)], step, [x.facts])[0][
        0
    ]


def registered() -> set[str]:
    """Return every rule that gives a gradient, every decomposition and every pattern."""
    rules = {f"rule {name}" for name, rule in registry.RULES.items() if rule.reason is None}
    patterns = {f"pattern {x.__name__}" for found in registry.MATCHERS.values() for x in found}
    return rules | patterns | {f"decomposition {name}" for name in registry.DECOMPOSITIONS}


def status(model: onnx.ModelProto, source: onnx.ModelProto, inputs: dict | None) -> str:
    """Return what a compile's check says, in this process."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(source, path := Path(folder, "source.onnx"))
        onnx.save(model, file := Path(folder, "train.onnx"))  # onnxruntime opens a file as it is.
        return gradcheck(Request(file, path, None, inputs, False), Path(folder), lambda *_: None).status


def difference(mutant: onnx.ModelProto, right: dict, feeds: dict) -> float:
    """Return the largest change in an output or a gradient, as a fraction of its norm."""
    found = runner(mutant)(feeds)
    floats = (name for name, x in right.items() if np.asarray(x).dtype.kind == "f")
    return max(np.linalg.norm(found[x] - right[x]) / (np.linalg.norm(right[x]) + 1e-3) for x in floats)


def mutants(row, reached: set[str]) -> Iterator[tuple[str, str, str]]:
    """Yield the location, the kind of fault and the outcome of each mutant of one row."""
    source, survey = row.model(dynamic=False), Mutator()
    right = survey.compile(source, row)
    reached |= survey.reached
    given = {name: row.values[name] for name in row.wrt}
    # As a user would: on synthetic inputs, unless the right model needs its own.
    inputs = None if (verdict := status(right, source, None)) == "passed" else given
    if inputs is not None:
        yield "", "synthetic inputs", verdict
        verdict = status(right, source, inputs)
    yield "", "none", verdict
    outputs = runner(source)(given)
    seeds = {
        port: normal(*outputs[y].shape).astype(outputs[y].dtype)
        for y, port in manifest(right)["seeds"].items()
    }
    results = runner(right)(given | seeds)
    for location in survey.locations:
        for kind, factor in FACTORS.items():
            mutant = Mutator(location, factor).compile(source, row)
            if status(mutant, source, inputs) == "failed":
                outcome = "caught"
            elif (change := difference(mutant, results, given | seeds)) <= EQUIVALENT:
                outcome = "equivalent"
            elif inputs is None and status(mutant, source, given) == "failed":
                outcome = "caught with inputs"
            else:
                outcome = "within tolerance" if change <= TOLERANCE else "missed"
            yield location, kind, outcome


def main(arguments: list[str] | None = None) -> int:
    """Return 1 if a mutant slipped through, or a right model failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the rows whose 'family: text' matches")
    parser.add_argument("--each", action="store_true", help="list every mutant, to compare two versions")
    given = parser.parse_args(arguments)
    pattern = given.pattern
    counts, reached, broken, caught = Counter(), set(), set(), set()
    for family, rows in (table() | {"patterns": ROWS}).items():
        for row in (row for row in rows if re.search(pattern, f"{family}: {row}")):
            for location, kind, outcome in mutants(row, reached):
                counts[kind, outcome] += 1
                if location and outcome != "equivalent":
                    broken.add((location, kind))
                    caught |= {(location, kind)} if outcome == "caught" else set()
                if given.each or outcome not in ("caught", "equivalent", "passed"):
                    print(f"{outcome}: {kind} {location} in {family}: {row}", file=sys.stderr, flush=True)
    print(f"| Fault | Mutants | {' | '.join(map(str.capitalize, OUTCOMES))} |\n{'|---' * 7}|")
    for kind in FACTORS:
        cells = [counts[kind, x] for x in OUTCOMES]
        print(f"| {kind} | {sum(cells)} | {' | '.join(map(str, cells))} |")
    right = ", ".join(f"{counts['none', x]} {x}" for x in ("passed", "inconclusive", "failed"))
    print(f"\nModels without a fault: {right}.")
    print(f"Of {len(broken)} ways to break a contribution, {len(caught)} are caught in some row.")
    if not pattern:
        print(f"Reached by no row: {', '.join(sorted(registered() - reached)) or 'nothing'}.")
    return int(any(counts[kind, "missed"] for kind in FACTORS) or counts["none", "failed"] > 0)


if __name__ == "__main__":
    gc.freeze()  # Or every collection would walk the libraries' objects.
    sys.exit(main())
