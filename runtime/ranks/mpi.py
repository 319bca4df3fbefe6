"""Ranks over MPI. The only importer of mpi4py.

A rank that fails would leave the others waiting in their next exchange for ever. So each exchange starts with
a meeting, which a failed rank attends too. If the others do not come in time, it aborts the job.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import mpi4py
import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.ranks.base import Failure, Item, Ranks

if TYPE_CHECKING:
    from onnx_autodiff.compiler.shapes.facts import Array

# Finalizing waits for all ranks. A process that leaves without it makes the launcher end the job.
mpi4py.rc.finalize = False

from mpi4py import MPI  # noqa: E402
from mpi4py.util import pkl5  # noqa: E402

PATIENCE_SECONDS = 5.0
# A waiting rank sleeps for this share of the time that it has waited, and leaves its core to the others.
_NAP_SHARE, _LONGEST_NAP_SECONDS = 0.02, 0.02
_FLUSH_SECONDS = 0.2


class MpiRanks(Ranks):
    def __init__(self, launched: int) -> None:
        world = MPI.COMM_WORLD
        self.rank, self.size = world.rank, world.size
        if self.size != launched:
            raise AutodiffError(
                f"{launched} processes were started, but MPI sees {self.size}, so the launcher belongs to "
                "another MPI than the one that mpi4py loaded. Use that one's mpiexec."
            )
        # pkl5 has no limit of 2 GiB.
        self._data, self._meetings = pkl5.Intracomm(world), world.Dup()
        machine = world.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self.threads = machine.Get_rank(), _share_of_cores(machine.Get_size())
        # Whether any rank has failed, and the highest of the numbers that they brought.
        self._notes = np.zeros(2, np.int64)
        self._meeting = MPI.Request()

    def broadcast(self, value: Item) -> Item:
        self.barrier()
        shared: Item = self._data.bcast(value if self.is_first else None)
        return shared

    def all_max(self, number: int) -> int:
        self._attend(failed=False, number=number)
        self._has_met(math.inf)
        if self._notes[0]:
            raise AutodiffError("Another rank has failed.")
        return int(self._notes[1])

    def all_sum(self, buffer: Array) -> None:
        self.barrier()
        self._data.Allreduce(MPI.IN_PLACE, buffer, MPI.SUM)

    def finish(self) -> None:
        self.barrier()
        MPI.Finalize()

    def fail(self, failure: Failure, report: Callable[[Failure], None]) -> int:
        if MPI.Is_finalized():
            return super().fail(failure, report)
        # Ctrl-C may have interrupted a meeting, which must end before another can start.
        has_met = self._has_met(PATIENCE_SECONDS)
        is_cause = not (has_met and self._notes[0])
        if has_met and is_cause:
            self._attend(failed=True)
            has_met = self._has_met(PATIENCE_SECONDS)
        if not has_met:
            report(_signed(failure, self.rank))
            self._abort(failure.status)
        causes = self._meetings.allgather(_signed(failure, self.rank) if is_cause else None)
        first: Failure = next(filter(None, causes))
        if self.is_first:
            report(first)
        self._meetings.Barrier()  # The launcher may kill the rest as soon as one has left.
        MPI.Finalize()
        return first.status

    def _attend(self, *, failed: bool, number: int = 0) -> None:
        self._notes[:] = failed, number
        self._meeting = self._meetings.Iallreduce(MPI.IN_PLACE, self._notes, MPI.MAX)

    def _has_met(self, seconds: float) -> bool:
        start = time.monotonic()
        while not self._meeting.Test():
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            time.sleep(min(_NAP_SHARE * waited, _LONGEST_NAP_SECONDS))
        return True

    def _abort(self, status: int) -> None:
        sys.stdout.flush()
        time.sleep(_FLUSH_SECONDS)  # The launcher drops the output that it has not yet passed on.
        self._data.Abort(status)


def _signed(failure: Failure, rank: int) -> Failure:
    return Failure(failure.status, f"On rank {rank}: {failure.message}") if rank else failure


def _share_of_cores(neighbours: int) -> int:
    """A launcher that binds each rank to cores has divided them already."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(allowed, cores // neighbours))
