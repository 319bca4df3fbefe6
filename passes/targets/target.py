"""What a model is emitted for: every workaround for a runtime, in one record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.quirks import Quirks
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.passes.targets import old_releases, onnxruntime_optimizer, openvino, webgpu
from onnx_autodiff.passes.targets.onnxruntime_kernels import FALLBACK_TYPES, KernelGaps
from onnx_autodiff.passes.targets.schedule import allow_in_place, order_results


@dataclass(frozen=True)
class Target:
    quirks: Quirks = field(default_factory=Quirks)
    kernel_gaps: KernelGaps = field(default_factory=dict)
    # They run in order, after the clean-up. One that changes the manifest returns a new record.
    passes: Sequence[Callable[[TrainingModel], TrainingModel | None]] = ()
    # These run before the clean-up, which removes what they leave behind.
    rewrites: Sequence[Callable[[TrainingModel], None]] = ()


# For an intermediate model, which is measured or compiled further and never run.
NO_RUNTIME = Target()

# onnxruntime on the CPU and on WebAssembly, and OpenVINO.
STOCK_RUNTIMES = Target(
    Quirks(
        gather_needs_equal_axes=True,
        scan_must_read_a_slice=True,
        branches_must_agree_on_ranks=True,
        conv_needs_static_kernel=True,
        loops_copy_sequences=True,
        scalars_broadcast_slowly=True,
    ),
    FALLBACK_TYPES,
    (
        openvino.copy_branch_results,
        openvino.copy_shifted_states,
        openvino.avoid_captures,
        old_releases.view_half_weights,
        allow_in_place,
        openvino.separate_square_weights,
        order_results,
    ),
    (onnxruntime_optimizer.pad_all_axes, old_releases.add_norm_biases),
)

# The same, with only what WebGPU runs on the device. It has the fewest kernels of the GPU providers.
GPU_PROVIDERS = replace(
    STOCK_RUNTIMES,
    quirks=replace(
        STOCK_RUNTIMES.quirks, max_pool_lacks_indices=True, lacks_float64=True, if_loses_host_values=True
    ),
    rewrites=(*STOCK_RUNTIMES.rewrites, webgpu.respell_for_device),
)


def target_for(options: Options) -> Target:
    return GPU_PROVIDERS if options.tune == "gpu" else STOCK_RUNTIMES
