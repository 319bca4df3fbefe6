"""The compiler, as the sequence of its stages."""

from __future__ import annotations

from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.gc_pause import collector_paused
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes import stages
from onnx_autodiff.passes.adapt.tying import find_tying_candidates
from onnx_autodiff.passes.base.compiled import Choice, Compiled, Tensor
from onnx_autodiff.passes.base.results import Emitted, Objective, Program
from onnx_autodiff.passes.differentiate.lower import require_rules
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.targets.target import STOCK_RUNTIMES, Target

STAGE_COUNT = 11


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
    objective = run(stages.specialise, program, objective)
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
        has_accuracy=bool(objective.loss.accuracy),
        files=[*source.files, *program.files, *objective.loss.files],
        external=source.external,
        warnings=training.context.warnings,
        shortcuts=objective.shortcuts,
    )
