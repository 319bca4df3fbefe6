"""The compiler, as the sequence of its stages."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import onnx

from onnx_autodiff.compiler.files.load import Model, Source, load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.gc_pause import collector_paused
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes import stages
from onnx_autodiff.passes.adapt.tying import find_tying_candidates
from onnx_autodiff.passes.base.compiled import Choice, Compiled, Tensor
from onnx_autodiff.passes.base.results import Emitted, Objective, Program
from onnx_autodiff.passes.differentiate.lower import require_rules
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.targets.target import STOCK_RUNTIMES, Target

STAGE_COUNT = 10
Repeatable = str | Sequence[str] | None


@collector_paused()
def compile_source(
    source: Source, options: Options, run: Runner | None = None, target: Target = STOCK_RUNTIMES
) -> Compiled:
    """Turn a freshly loaded `source` into its training model."""
    run, model = run or Runner(source), source.model
    run(stages.check_modifying_ops, model, options)
    adapted = run(stages.adapt, model, options)
    program = run(stages.normalise, model, options, adapted, target.quirks)
    objective = run(stages.choose_objective, program)
    choice = describe_choice(program, objective)
    require_rules(run(stages.lower, program, objective).blocked)
    gradients = run(stages.grow_and_sum, program, objective)
    training = run(stages.stitch, program, objective, gradients)
    training = run(stages.build_step, program, objective, gradients, training)
    training = run(stages.optimise, training)
    emitted = run(stages.emit, training, target)
    return _compiled(source, program, objective, choice, emitted)


def describe_choice(program: Program, objective: Objective) -> Choice:
    """Return the selection as plain data. It reads the layers as they were before lowering."""
    selection, sharing = objective.selection, program.adapted.sharing
    return Choice(
        [Tensor.of(value, selection.aliases) for value in selection.wrt],
        selection.left_out,
        selection.doubtful,
        selection.aliases,
        sharing,
        find_tying_candidates(program.context.model, selection.wrt, sharing),
    )


def _compiled(
    source: Source, program: Program, objective: Objective, choice: Choice, emitted: Emitted
) -> Compiled:
    training = emitted.training
    return Compiled(
        model=training.model,
        backward_model=training.backward_model,
        update_model=training.update_model,
        closing=training.closing,
        manifest=training.manifest,
        defaults=emitted.defaults,
        options=training.options,
        choice=choice,
        loss_inputs=[x.name or "" for x in training.model.graph.inputs if x in objective.loss.tensors],
        statistics=[x.name or "" for x in program.statistics],
        files=[*source.files, *program.files, *objective.loss.files],
        external=source.external,
        warnings=training.context.warnings,
    )


def differentiate(
    model: Model,
    *,
    wrt: Repeatable = None,
    of: Repeatable = None,
    freeze: Repeatable = None,
    stop_gradient: Repeatable = None,
    allow_unused: bool = False,
    tie: Repeatable = None,
    untie: Repeatable = None,
    ties: str = "split",
    straight_through: Repeatable = None,
    weights: str = "initializers",
    stitch: str = "safe-add-fwd-outputs",
    save: Repeatable = None,
    recompute: Repeatable = None,
    gradient: Repeatable | Mapping[str, Model] = None,
    loss: Repeatable = None,
    optimizer: str | None = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    lora: str | None = None,
    new_head: int | None = None,
    batch_norm: str | None = None,
    dropout: str | None = None,
    tune: str = "cpu",
    memory_budget: float | None = None,
) -> onnx.ModelProto:
    """Compile `model`, which is left as it is, into a training model. The keywords are the command's flags.

    This does not run the numerical check; `check` does.
    """
    keywords = {name: value for name, value in locals().items() if name != "model"}
    options = Options.parse(**keywords)
    with collector_paused():
        compiled = compile_source(load_model(model), options)
    for message in compiled.warnings:
        warnings.warn(message, stacklevel=2)
    return to_proto(compiled.model)
