"""Joins the job of an MPI launcher, if one started this process. MPI is not even imported otherwise."""

from __future__ import annotations

import os

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.ranks.base import Ranks

# Where Open MPI, and MPICH with its kin and Slurm's PMI-2, tell a process how many were started.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def join_job() -> Ranks:
    launched = _launched()
    if launched == 1:
        return Ranks()
    try:
        from onnx_autodiff.runtime.ranks.mpi import MpiRanks
    except (ImportError, RuntimeError) as error:  # mpi4py raises the latter when it finds no MPI library.
        reason = str(error).partition("\n")[0]
        raise AutodiffError(
            f"This is one of {launched} MPI processes, but MPI cannot be loaded ({reason}). "
            "To get it, run pip install '.[mpi]' in a clone."
        ) from error
    return MpiRanks(launched)


def _launched() -> int:
    names = (*_SIZE_VARIABLES, *(["SLURM_STEP_NUM_TASKS"] if "PMIX_RANK" in os.environ else []))
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), 1)
