"""The stages of the compiler, each as the list of its passes. `pipeline.py` puts them in order."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

import onnx_autodiff.rules  # noqa: F401  (importing registers them)
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.quirks import Quirks
from onnx_autodiff.passes.adapt.lora import attach_adapters
from onnx_autodiff.passes.adapt.modes import set_modes
from onnx_autodiff.passes.adapt.running_stats import carry_statistics, separate_statistics, spell_out_norms
from onnx_autodiff.passes.adapt.tying import share_as_asked
from onnx_autodiff.passes.base.infer_shapes import annotate, settle_axes
from onnx_autodiff.passes.base.named_axes import guard_axes
from onnx_autodiff.passes.base.results import (
    Adapted,
    Emitted,
    Examples,
    Gradients,
    Lowered,
    Objective,
    Program,
    Shortcuts,
    TrainingModel,
)
from onnx_autodiff.passes.conv_layout.fold_norms import fold_norms
from onnx_autodiff.passes.conv_layout.image_layout import lay_out_images
from onnx_autodiff.passes.differentiate.gradient_nodes import expand_gradient_nodes
from onnx_autodiff.passes.differentiate.growth import grow_backward
from onnx_autodiff.passes.differentiate.guarded_calls import inline_guarded_calls
from onnx_autodiff.passes.differentiate.lower import decompose_path
from onnx_autodiff.passes.differentiate.stitching import forward_only, saved_activations, stitch_backward
from onnx_autodiff.passes.head.head import attach_head
from onnx_autodiff.passes.modes.derivatives import add_derivatives, prepare_mode
from onnx_autodiff.passes.modes.example_axes import free_batch_axis, single_out
from onnx_autodiff.passes.modes.examples import map_examples
from onnx_autodiff.passes.normalise.custom_gradients import supply_gradients
from onnx_autodiff.passes.normalise.modifying import refuse_modifying_nodes
from onnx_autodiff.passes.normalise.normal_form import to_normal_form
from onnx_autodiff.passes.normalise.pools import respell_pools
from onnx_autodiff.passes.objective.exposed import expose_tensors
from onnx_autodiff.passes.objective.loss import attach_losses
from onnx_autodiff.passes.objective.scalar import choose_scalar
from onnx_autodiff.passes.objective.selection import select
from onnx_autodiff.passes.optimise.broadcasts import drop_expansions
from onnx_autodiff.passes.optimise.cleanup import clean_up
from onnx_autodiff.passes.optimise.column_sums import multiply_column_sums
from onnx_autodiff.passes.optimise.gemm import optimise_products
from onnx_autodiff.passes.optimise.joined_scatters import join_pieces
from onnx_autodiff.passes.optimise.late_unpacking import unpack_late
from onnx_autodiff.passes.optimise.long_loops import chunk_long_loops
from onnx_autodiff.passes.optimise.scalars import raise_scalars
from onnx_autodiff.passes.optimise.softplus import vectorise_softplus
from onnx_autodiff.passes.optimise.sparse_embeddings import keep_rows_sparse
from onnx_autodiff.passes.quantized.int8 import multiply_in_integers
from onnx_autodiff.passes.quantized.masters import attach_masters
from onnx_autodiff.passes.replicate.loss_weights import weigh_losses
from onnx_autodiff.passes.replicate.split_step import split_step
from onnx_autodiff.passes.specialise.fixed_inputs import fix_inputs
from onnx_autodiff.passes.specialise.frozen_prefix import split_frozen_prefix
from onnx_autodiff.passes.specialise.half_precision import multiply_in_half
from onnx_autodiff.passes.specialise.recomputation import recompute_cheap_values
from onnx_autodiff.passes.specialise.tokens import skip_tokens, without_skipped
from onnx_autodiff.passes.specialise.used_rows import cut_tables
from onnx_autodiff.passes.step.accumulation import loss_parts
from onnx_autodiff.passes.step.decay import undecayed_weights
from onnx_autodiff.passes.step.interface import expose_state, finish_interface
from onnx_autodiff.passes.step.lr_scales import learning_rate_scales
from onnx_autodiff.passes.step.optimizer import attach_optimizer
from onnx_autodiff.passes.step.unused_weights import reached_weights
from onnx_autodiff.passes.targets.onnxruntime_kernels import fill_kernel_gaps
from onnx_autodiff.passes.targets.target import Target


def check_modifying_ops(model: ir.Model, options: Options) -> None:
    """Refuse nodes that overwrite values, which a backward graph may need."""
    refuse_modifying_nodes(model, options)


def adapt(model: ir.Model, options: Options) -> Adapted:
    """Change the weights as the flags ask. It works at the source's opset, because `export` does the same."""
    sharing = share_as_asked(model, options)
    separated = separate_statistics(model, options)
    head = attach_head(model, options, options.resumed_state)
    adapters = attach_adapters(model, options, head)
    return Adapted(replace(sharing, untied=sharing.untied | separated), head, adapters)


def normalise(model: ir.Model, options: Options, adapted: Adapted, quirks: Quirks) -> Program:
    """Bring the model to the one form that the rules know, and infer its shapes."""
    to_normal_form(model, options)
    if options.per_example:
        free_batch_axis(model)
    context = Context(model, options, quirks)
    fix_inputs(context)
    masters = attach_masters(context)
    set_modes(context)
    statistics = carry_statistics(context)
    files = supply_gradients(context)
    annotate(context)
    respell_pools(context)
    expand_gradient_nodes(context)
    return Program(context, adapted, statistics, files, masters)


def choose_objective(program: Program) -> Objective:
    """Attach the loss, so that ordinary rules differentiate it, and resolve `--wrt` and `--of`."""
    context = program.context
    loss = attach_losses(program)
    selection = select(program, loss)
    expose_tensors(context, selection, loss)
    undecayed = undecayed_weights(context, selection)  # Roles are read before any layer is rewritten.
    examples = single_out(program, selection, loss) if context.options.per_example else None
    scalar = choose_scalar(context, selection, loss)
    settle_axes(context, selection)
    objective = Objective(selection, loss, scalar, undecayed, loss_weights=None, examples=examples)
    return replace(objective, loss_weights=weigh_losses(program, objective))


def specialise(program: Program, objective: Objective) -> Objective:
    """Leave out the work that a job's loss and data do not need, and lower the precision if that is asked."""
    context, selection, loss = program.context, objective.selection, objective.loss
    options, shortcuts = context.options, Shortcuts()
    if (feeding := options.feeding) is not None and loss.name:
        pinned = [*selection.of, *selection.stopped, *objective.counts, *program.statistics.values()]
        trained, prefix, reference = [*selection.wrt, *program.statistics], None, None
        if feeding.is_repeatable and not options.replicated:
            prefix = split_frozen_prefix(context, trained, [*pinned, *loss.predictions], loss.tensors)
        if prefix is None and (reference := skip_tokens(context, objective, pinned)) is not None:
            loss = without_skipped(loss)
        shortcuts = Shortcuts(reference, prefix, tuple(cut_tables(context, selection)))
    if options.precision == "int8":
        multiply_in_integers(context, selection.wrt)
    if shortcuts != Shortcuts() or options.precision == "int8":
        annotate(context, selection)
    return replace(objective, loss=loss, shortcuts=shortcuts)


def lower(program: Program, objective: Objective) -> Lowered:
    """Rewrite the gradient's path into operators that have rules, and convolutions into fast forms."""
    context, selection = program.context, objective.selection
    if context.options.mode != "reverse":
        prepare_mode(context, selection)
    fold_norms(context, selection)
    lay_out_images(context, selection)
    spell_out_norms(context, selection)
    inline_guarded_calls(context, selection)
    blocked = decompose_path(context, selection, assumed=selection)
    if context.options.precision == "float16":
        multiply_in_half(context, selection, objective.loss)
        annotate(context, selection)
    return Lowered(blocked)


def grow_and_sum(program: Program, objective: Objective) -> Gradients:
    """Backward growth for each subgraph, with gradient summation for each tensor."""
    context = program.context
    backward, seeds, gradients = grow_backward(context, objective)
    parts = loss_parts(context, objective)
    reached = reached_weights(context, objective.selection)
    return Gradients(backward, seeds, gradients, parts, reached)


def stitch(program: Program, objective: Objective, gradients: Gradients) -> TrainingModel:
    """Join the backward graph to the forward one, or make it a model of its own."""
    if program.context.options.feeding is not None:
        saved = saved_activations(program.context, gradients.backward)
        recompute_cheap_values(program.context, objective.selection, saved)
    training = stitch_backward(program.context, objective, gradients)
    if not program.context.options.is_second_order:
        guard_axes(program.context)
    return training


def derive(program: Program, objective: Objective, first_order: TrainingModel | None) -> TrainingModel:
    """Add the tangents, Jacobians or Hessians that `--mode` asks for."""
    training = add_derivatives(first_order or forward_only(program.context, objective), objective.selection)
    guard_axes(program.context)
    return expose_state(training, program.statistics)


def map_over_examples(training: TrainingModel, examples: Examples) -> TrainingModel:
    """Run the model for one example on each of a batch."""
    return map_examples(training, examples)


def build_step(
    program: Program, objective: Objective, gradients: Gradients, training: TrainingModel
) -> TrainingModel:
    """Turn the gradient outputs into an update of state, which replicas run as a model of its own."""
    scales = learning_rate_scales(program, objective.selection)
    training, update = attach_optimizer(training, objective, gradients, scales)
    state = {**update.state, **program.statistics}
    training = expose_state(training, state)
    return split_step(training, objective, update, program.statistics)


def optimise(training: TrainingModel) -> TrainingModel:
    """Rewrite what the compiler added into cheaper forms."""
    quirks = training.context.quirks
    join_pieces(training)
    drop_expansions(training)
    vectorise_softplus(training)
    if quirks.loops_copy_sequences:
        chunk_long_loops(training)
    training = keep_rows_sparse(training)
    optimise_products(training)
    multiply_column_sums(training)
    if quirks.scalars_broadcast_slowly:
        raise_scalars(training)
    unpack_late(training)
    return training


def emit(training: TrainingModel, target: Target) -> Emitted:
    """Clean up, work round the target's faults, and write the interface."""
    for rewrite in target.rewrites:
        rewrite(training)
    fill_kernel_gaps(training, target.kernel_gaps)
    clean_up(training)
    for workaround in target.passes:
        training = workaround(training) or training
    return Emitted(training, finish_interface(training))
