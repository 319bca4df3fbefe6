"""Reverse-mode views of the other modes: models whose gradients come from the derivatives under test.

The gradcheck then holds those to finite differences, like any other gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler import manifest as manifests
from onnx_autodiff.compiler.autodiff.activity import gradient_facts
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.summation import zeros
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.graph.graphs import defined, prune, redirect
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Facts, declare
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.passes.targets.target import STOCK_RUNTIMES

Names = Mapping[str, str]


def reverse_views(copy: Callable[[], ir.Model], manifest: Manifest) -> Iterator[ir.Model]:
    """Yield one for the first derivatives, and another for any second ones. `copy` gives the model."""
    gradients = manifest.gradients
    if gradients:
        yield _finished(copy(), manifest, manifest.seeds, gradients)
    if manifest.tangents:
        yield _transposed(copy(), manifest)
    elif manifest.jacobians or manifest.hessians:
        rows = manifest.jacobians | {gradients[x]: row for x, row in manifest.hessians.items()}
        yield _contracted(copy(), manifest, rows)


def returned_tangents(manifest: Manifest) -> dict[str, str]:
    """Return the output that holds the tangent of each tensor. An HVP is that of a gradient."""
    return manifest.output_tangents | {manifest.gradients[x]: port for x, port in manifest.hvps.items()}


def _transposed(model: ir.Model, manifest: Manifest) -> ir.Model:
    """The tangents are linear in those that are fed, so their gradients for these are the tensors' own."""
    returned = returned_tangents(manifest)
    options = Options(wrt=tuple(manifest.tangents.values()), of=tuple(returned.values()), allow_unused=True)
    compiled = compile_source(
        Source(model, [], False, model.ir_version), replace(options, tune="gpu"), None, STOCK_RUNTIMES
    )
    seeds = {y: compiled.manifest.seeds[port] for y, port in returned.items()}
    gradients = {x: compiled.manifest.gradients[port] for x, port in manifest.tangents.items()}
    return _finished(compiled.model, replace(manifest, loss=""), seeds, gradients)


def _contracted(model: ir.Model, manifest: Manifest, rows: Mapping[str, Names]) -> ir.Model:
    """A gradient is the sum of each seed times its block."""
    annotate(context := Context(model, Options()))
    graph, op = model.graph, Builder(context, model.graph, prefix="check")
    values, seeds = {x.name: op.wrap(x) for x in defined(graph)}, {}
    totals: dict[str, Expr] = {}
    for y, row in rows.items():
        facts = gradient_facts(values[y].value)
        seed = op.placeholder(f"{y}_seed", Facts(facts.dtype))
        graph.inputs.append(declare(seed.value, seed.facts))
        seeds[y] = str(seed.value.name)
        for x, port in row.items():
            block, rank = values[port], values[y].rank
            term = (seed.cast(block.dtype).unsqueeze(range(rank, block.rank)) * block).sum(range(rank))
            term = term.cast(values[x].dtype)
            totals[x] = totals[x] + term if x in totals else term
    results = {x: op.copy(total) for x, total in totals.items()}
    graph.outputs.extend(declare(y.value, Facts(y.dtype)) for y in results.values())
    gradients = {x: str(y.value.name) for x, y in results.items()}
    return _finished(model, replace(manifest, loss=""), seeds, gradients)


def _finished(model: ir.Model, manifest: Manifest, seeds: Names, gradients: Names) -> ir.Model:
    """Put zeros in place of the tangents, drop the outputs of the mode, and write the view's manifest."""
    annotate(context := Context(model, Options()))
    graph, op = model.graph, Builder(context, model.graph, prefix="check")
    values = {x.name: x for x in defined(graph)}
    for x, port in manifest.tangents.items():
        redirect(values[port], zeros(op.wrap(values[x])).value)
        graph.inputs.remove(values[port])
    dropped = set(manifest.derivatives) - {*seeds, *gradients.values()}
    graph.outputs[:] = [y for y in graph.outputs if y.name not in dropped]
    graph.sort()
    named = [*seeds, *gradients, *manifest.stopped, *(entry["of"] for entry in manifest.losses.values())]
    prune(graph, [values[name] for name in named if name in values])
    view = Manifest(
        dict(seeds),
        dict(gradients),
        manifest.targets,
        manifest.state,
        loss=manifest.loss,
        losses=manifest.losses,
        stopped=manifest.stopped,
        estimated=manifest.estimated,
        ties=manifest.ties,
        mixed_precision=manifest.mixed_precision,
    )
    model.metadata_props[manifests.KEY] = view.to_json()
    return model
