"""The processes that train together. Outside mpiexec there is one, and MPI is not even imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from onnx_autodiff.compiler.shapes.facts import Array

Item = TypeVar("Item")


class Failure(NamedTuple):
    status: int
    message: str


class Ranks:
    """A process on its own. All ranks of a job must call these methods in the same order."""

    rank, size = 0, 1
    # Its number among the ranks of its machine.
    local_rank = 0
    # What each may use of its machine. None leaves that to onnxruntime.
    threads: int | None = None

    @property
    def is_first(self) -> bool:
        """Whether this is the one that reports and writes."""
        return self.rank == 0

    def broadcast(self, value: Item) -> Item:
        """The value that the first rank gives."""
        return value

    def barrier(self) -> None:
        """Wait for the others."""
        self.all_max(0)

    def all_max(self, number: int) -> int:
        return number

    def all_sum(self, buffer: Array) -> None:
        """Replace the contents of a contiguous array by their sum over the ranks."""

    def finish(self) -> None:
        """Leave the job, once all are done."""

    def fail(self, failure: Failure, report: Callable[[Failure], None]) -> int:
        """End the whole job, have one rank `report` why, and return the exit status."""
        report(failure)
        return failure.status
