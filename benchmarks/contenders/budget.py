"""onnx-autodiff, recomputing what does not fit a memory budget."""

from functools import partial

from workloads import MEMORY_BUDGET

from contenders import ours

prepare = partial(ours.prepare, budget=MEMORY_BUDGET)
load = partial(ours.load, budget=MEMORY_BUDGET)
