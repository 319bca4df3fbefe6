"""The compiler, as the list of its passes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx

import onnx_autodiff.rules  # noqa: F401  (importing registers them)
from onnx_autodiff.compiler.files.load import Model, load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.garbage import collector_paused
from onnx_autodiff.compiler.malformed import blaming_malformed_nodes
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapting.adapters import attach_adapters
from onnx_autodiff.passes.adapting.head import attach_head
from onnx_autodiff.passes.adapting.modes import set_modes
from onnx_autodiff.passes.adapting.statistics import carry_statistics, separate_statistics, spell_out_norms
from onnx_autodiff.passes.adapting.tying import find_accidents, tie_weights
from onnx_autodiff.passes.annotate import annotate, settle_axes
from onnx_autodiff.passes.choosing.selection import select
from onnx_autodiff.passes.cleanup import clean_up
from onnx_autodiff.passes.gradient_nodes import expand_gradient_nodes
from onnx_autodiff.passes.growth import grow_backward
from onnx_autodiff.passes.guarded_calls import inline_guarded_calls
from onnx_autodiff.passes.interface import expose_state, finish_interface
from onnx_autodiff.passes.job import Job
from onnx_autodiff.passes.kernels import fill_kernel_gaps
from onnx_autodiff.passes.lower import lower
from onnx_autodiff.passes.modifying import refuse_modifying_nodes
from onnx_autodiff.passes.normalising.normalise import normalise
from onnx_autodiff.passes.normalising.pools import respell_pools
from onnx_autodiff.passes.portability import (
    avoid_captures,
    copy_branch_results,
    copy_shifted_states,
    separate_square_weights,
)
from onnx_autodiff.passes.steps.halves import split_step
from onnx_autodiff.passes.steps.loss import attach_losses
from onnx_autodiff.passes.steps.optimizer import attach_optimizer, choose_objective, plan_update
from onnx_autodiff.passes.steps.shares import weigh_replicas
from onnx_autodiff.passes.stitching import stitch_backward
from onnx_autodiff.passes.supplied import supply_gradients
from onnx_autodiff.passes.tuning.column_sums import multiply_column_sums
from onnx_autodiff.passes.tuning.fold_norms import fold_norms
from onnx_autodiff.passes.tuning.image_layout import lay_out_images
from onnx_autodiff.passes.tuning.joining import join_pieces
from onnx_autodiff.passes.tuning.long_loops import chunk_long_loops
from onnx_autodiff.passes.tuning.products import tune_products
from onnx_autodiff.passes.tuning.scalars import raise_scalars
from onnx_autodiff.passes.tuning.schedule import allow_in_place, order_results
from onnx_autodiff.passes.tuning.sparse import keep_rows_sparse

PASSES: dict[str, Callable[[Job], None]] = {
    "modifying-op check": refuse_modifying_nodes,
    "tying": tie_weights,
    "shared statistics": separate_statistics,
    "new head": attach_head,
    "adapters": attach_adapters,
    "normalise": normalise,
    "modes": set_modes,
    "running statistics": carry_statistics,
    "supplied gradients": supply_gradients,
    "shapes": annotate,
    "pool sizes": respell_pools,
    "Gradient nodes": expand_gradient_nodes,
    "loss": attach_losses,
    "selection": select,
    "accidents": find_accidents,
    "objective": choose_objective,
    "named axes": settle_axes,
    "replica shares": weigh_replicas,
    "frozen norms": fold_norms,
    "image layout": lay_out_images,
    "training norms": spell_out_norms,
    "guarded calls": inline_guarded_calls,
    "lower": lower,
    "backward growth and summation": grow_backward,
    "update plan": plan_update,
    "stitching": stitch_backward,
    "optimizer": attach_optimizer,
    "state": expose_state,
    "update model": split_step,
    "joined pieces": join_pieces,
    "long loops": chunk_long_loops,
    "sparse rows": keep_rows_sparse,
    "matrix products": tune_products,
    "column sums": multiply_column_sums,
    "scalars": raise_scalars,
    "kernel gaps": fill_kernel_gaps,
    "clean-up": clean_up,
    "branch results": copy_branch_results,
    "shifted states": copy_shifted_states,
    "captures": avoid_captures,
    "in-place state": allow_in_place,
    "square weights": separate_square_weights,
    "schedule": order_results,
    "interface": finish_interface,
}

Repeatable = str | Sequence[str] | None


def run_passes(job: Job) -> Iterator[str]:
    """Run the passes one by one, and yield the name of each when it is done."""
    for name, run in PASSES.items():
        with blaming_malformed_nodes(job.model):
            run(job)
        yield name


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
        job = Job(load_model(model), options)
        for _ in run_passes(job):
            pass
    for message in job.warnings:
        warnings.warn(message, stacklevel=2)
    return to_proto(job.model)
