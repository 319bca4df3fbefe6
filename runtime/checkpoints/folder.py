"""The folders that checkpoints go to: the one that a run holds, and spare ones for when it ends early."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.checkpoints.file import FILE_NAME

LOCK_NAME = ".lock"


@contextlib.contextmanager
def held_folder(folder: Path, *, resume: bool) -> Iterator[None]:
    """Keeps other runs out. The system releases the lock when the process dies, however that happens."""
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            held.enter_context(filelock.FileLock(folder / LOCK_NAME, timeout=0))
        except filelock.Timeout as error:
            raise AutodiffError(
                f"The checkpoint folder '{folder}' is locked, because another run is using it. "
                "Wait for that run to end, or give --checkpoint another folder."
            ) from error
        except OSError as error:
            raise AutodiffError(
                f"Cannot keep checkpoints in '{folder}': {error.strerror}. "
                "Give --checkpoint a writable folder."
            ) from error
        if not resume and (folder / FILE_NAME).exists():
            raise AutodiffError(
                f"'{folder}' holds a checkpoint already. "
                "Add --resume to go on from it, or name another folder."
            )
        yield


def spare_folders(output: Path) -> Iterator[Path]:
    """New folders, each made when it is asked for: beside `output`, here, and among the temporary files."""
    for parent in dict.fromkeys([output.parent, Path()]):
        with contextlib.suppress(OSError):
            yield _new_folder(parent / f"{output.name}.checkpoint")
    with contextlib.suppress(OSError):
        yield Path(tempfile.mkdtemp(prefix=f"{output.name}.checkpoint-"))


def _new_folder(stem: Path) -> Path:
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path(f"{stem}-{number}") if number > 1 else stem).mkdir()
            break
    return folder
