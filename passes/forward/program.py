"""What a run has to know about a model before it compiles it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes import stages
from onnx_autodiff.passes.base.results import Program
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.targets.target import NO_RUNTIME
from onnx_autodiff.training.lora import SUFFIXES


def forward_program(source: Source, options: Options) -> Program:
    """Return the model with its adapters and its facts, before anything is chosen or rewritten."""
    run, model = Runner(source), source.model
    run(stages.check_modifying_ops, model, options)
    return run(stages.normalise, model, options, run(stages.adapt, model, options), NO_RUNTIME.quirks)


def resumed_options(
    source: Source, options: Options, state: Collection[str], weights: Sequence[str]
) -> Options:
    """Return options that train the weights that a checkpoint was training, whatever the defaults are.

    `state` names all that it holds. `weights` names those among it, and is empty for an early checkpoint.
    """
    options = replace(options, resumed_state=tuple(state))
    adapters = [name for name in state if name.endswith(SUFFIXES)] if options.lora else []
    program = forward_program(source, replace(options, wrt=(*options.wrt, *adapters)))
    stored = source.model.graph.initializers
    trained = weights or [name for name, x in stored.items() if name in state and x not in program.statistics]
    added = [str(x.name) for x in (*program.adapted.head, *program.adapted.adapters)]
    return replace(options, wrt=tuple(trained), freeze=tuple(name for name in added if name not in trained))
