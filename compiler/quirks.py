"""Faults of runtimes that must be avoided before emission, because they decide what is saved or read."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Quirks:
    """The defaults are those of a runtime that follows the standard."""

    # GatherElements fails where the data is longer than the indices along another axis.
    gather_needs_equal_axes: bool = False
    # A Scan whose body reads no slice runs only once.
    scan_must_read_a_slice: bool = False
    # Ranks are taken from the length of a saved shape, so both branches of an If must agree on it.
    branches_must_agree_on_ranks: bool = False
    # A Conv does not run with a kernel of dynamic size.
    conv_needs_static_kernel: bool = False
    # A Loop copies a sequence's list of tensors in every iteration.
    loops_copy_sequences: bool = False
    # A scalar of lower rank is spread along the last axis only, which is slow where that is short.
    scalars_broadcast_slowly: bool = False
    # MaxPool fails if its second output is asked for.
    max_pool_lacks_indices: bool = False
    # Not even the nodes that fall back to the CPU may compute in float64, as in a browser on WebGPU.
    lacks_float64: bool = False
    # What a branch computes on the host may come out of the If as 0. Its condition also stalls the device.
    if_loses_host_values: bool = False
