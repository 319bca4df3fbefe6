"""The compiler, as the sequence of its stages."""

from __future__ import annotations

from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.gc_pause import collector_paused
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes import stages
from onnx_autodiff.passes.adapt.tying import find_tying_candidates
from onnx_autodiff.passes.base.compiled import Choice, Compiled, Tensor
from onnx_autodiff.passes.base.results import Emitted, Objective, Program, TrainingModel
from onnx_autodiff.passes.differentiate.lower import require_rules
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.targets.target import Target, target_for

# The modes that need no gradient first.
_FROM_OUTPUTS = ("forward", "jacobian")


@collector_paused()
def compile_source(
    source: Source, options: Options, run: Runner | None = None, target: Target | None = None
) -> Compiled:
    """Turn a freshly loaded `source` into its training model."""
    run, model, target = run or Runner(source), source.model, target or target_for(options)
    run(stages.check_modifying_ops, model, options)
    adapted = run(stages.adapt, model, options)
    program = run(stages.normalise, model, options, adapted, target.quirks)
    objective = run(stages.choose_objective, program)
    choice = describe_choice(program, objective)
    objective = run(stages.specialise, program, objective)
    require_rules(run(stages.lower, program, objective).blocked)
    training = _differentiate(run, program, objective)
    if objective.examples is not None:
        training = run(stages.map_over_examples, training, objective.examples)
    training = run(stages.optimise, training)
    emitted = run(stages.emit, training, target)
    return _compiled(source, program, objective, choice, emitted)


def stage_count(options: Options) -> int:
    return (9 if options.mode in _FROM_OUTPUTS else 11) + bool(options.per_example)


def _differentiate(run: Runner, program: Program, objective: Objective) -> TrainingModel:
    mode = program.context.options.mode
    if mode in _FROM_OUTPUTS:
        return run(stages.derive, program, objective, None)
    gradients = run(stages.grow_and_sum, program, objective)
    training = run(stages.stitch, program, objective, gradients)
    if mode == "reverse":
        return run(stages.build_step, program, objective, gradients, training)
    return run(stages.derive, program, objective, training)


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
        examples=objective.examples,
    )
