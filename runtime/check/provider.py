"""Compares a provider's gradients with the CPU's, which the gradcheck has verified."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import CheckFailed
from onnx_autodiff.compiler.graph.graphs import all_nodes, defined, prune
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.shapes.facts import HALF_TYPES, facts_of
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.passes.quantized.twin import has_rounding
from onnx_autodiff.runtime.check import steps
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.check.tape.instrumented import inline_calls, make_deterministic
from onnx_autodiff.runtime.check.tape.values import Values, is_finite, norm
from onnx_autodiff.runtime.check.under_test import copy_of
from onnx_autodiff.runtime.engine.ort import RunError, Session
from onnx_autodiff.runtime.engine.providers import Provider

# As fractions of a gradient's norm, and of the largest norm. A Relu that rounds to its other side costs 1%.
_TOLERANCE, _FLOOR = 0.05, 1e-4
_ROUNDED_TOLERANCE, _ROUNDED_FLOOR = 0.25, 1e-2
# What the loss scale is divided by, until float16 does not overflow.
_LOWERINGS = (1, 2**4, 2**8, 2**12)


def compare_with_cpu(compiled: Compiled, batch: Values, provider: Provider) -> str:
    """Return what was found, or raise CheckFailed."""
    model, names = _gradient_model(compiled)
    if make_deterministic(model):
        return f"{provider.name}; the model is random, so it was not compared with the CPU"
    is_rounded = has_rounding(model) or any(
        facts_of(y).dtype in HALF_TYPES for node in all_nodes(compiled.model) for y in node.outputs
    )
    tolerance, floor = (_ROUNDED_TOLERANCE, _ROUNDED_FLOOR) if is_rounded else (_TOLERANCE, _FLOOR)
    try:
        expected = _run(Session(model, arena=False, prepack=False), compiled, batch)
    except RunError:
        return f"{provider.name}; the CPU does not run the model, so they were not compared"
    try:
        found = _run(Session(model, provider=provider), compiled, batch)
    except RunError as error:
        raise RunError(f"The CPU runs the first batch, and {provider.name} does not: {error}.") from error
    norms = {port: norm(expected[port]) for port in names if is_finite(expected[port])}
    least = floor * max((size for port, size in norms.items() if port != compiled.manifest.loss), default=0)
    errors = {
        names[port]: norm(found[port].astype(np.float64) - expected[port]) / (size + least / tolerance or 1)
        for port, size in norms.items()
    }
    worst = np.max([0, *errors.values()])
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        reason = (
            f"On the first batch, {provider.name} and the CPU differ by up to {worst:.0%} "
            f"for {quoted(wrong)}. Upgrade the provider and its driver, or train on the CPU."
        )
        raise CheckFailed(
            f"The check failed. {reason} Nothing was trained.", asdict(Report("failed", reason))
        )
    return f"{provider.name}; the first batch's gradients are within {worst:.1e} of the CPU's"


def _gradient_model(compiled: Compiled) -> tuple[ir.Model, dict[str, str]]:
    """Return a copy with the loss and the gradients as its outputs, and what each of those belongs to."""
    model, manifest = copy_of(compiled.model), compiled.manifest
    owners = {port: name for name, port in manifest.applied.items()}
    if not manifest.reduce:
        steps.densify_gradients(model.graph, manifest)
    names = {port: owners.get(port, port) for port in (manifest.loss, *(manifest.reduce or owners))}
    model.graph.outputs[:] = [x for x in defined(model.graph) if x.name in names]
    prune(model.graph)
    inline_calls(model)
    model.graph.inputs[:] = [x for x in model.graph.inputs if x.uses() or x.is_initializer()]
    return model, names


def _run(session: Session, compiled: Compiled, batch: Values) -> Values:
    update = compiled.manifest.update
    scale = update["scalars"].get("loss_scale")
    for lowering in _LOWERINGS if scale else [1]:
        found = session.run(
            batch | {scale: np.array(update["settings"]["loss_scale"] / lowering, np.float32)}
        )
        if all(map(is_finite, found.values())):
            break
    return found
