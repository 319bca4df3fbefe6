"""Writing a set of files so that they appear whole and together, or not at all."""

from __future__ import annotations

import contextlib
import errno
import filecmp
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType

from onnx_autodiff.compiler.errors import AutodiffError, UsageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def staged(
    targets: Iterable[Path], *, inputs: Iterable[Path], make_parents: bool = False
) -> Iterator[Mapping[Path, Path]]:
    """Map each target to a hidden path of the same base name, and publish them if the block ends well.

    List every file that belongs to the set, each model before its data: a target that the block does not
    write is stale, and is removed. No target may be one of `inputs`. With `make_parents`, missing folders
    are made, and go again if they stay empty.

        with staged([out, data_path(out)], inputs=source.files) as draft:
            write_model(model, draft[out], external=source.external)
    """
    paths = list(targets)
    _check_targets(paths, list(inputs), make_parents)
    folders: dict[Path, Path] = {}
    made: list[Path] = []
    try:
        with handling(_unwind, [n for n in STOP_SIGNALS if signal.getsignal(n) == signal.SIG_DFL]):
            with _uninterrupted():
                for path in paths:
                    for parent in _missing_parents(path):
                        made.append(parent)
                        _make_folder(parent, path)
                    if path.parent.resolve() not in folders:
                        folders[path.parent.resolve()] = _hidden_folder(path)
            drafts = {path: folders[path.parent.resolve()] / path.name for path in paths}
            yield drafts
            with _locked(folders), _uninterrupted():
                _publish(drafts)
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise _cannot_write(paths[0], error) from error
        raise
    finally:
        with _uninterrupted():
            for folder in folders.values():
                shutil.rmtree(folder, ignore_errors=True)
            remove_if_empty(reversed(made))


def require_writable(targets: list[Path], inputs: list[Path], *, make_parents: bool = False) -> None:
    """Raise now what `staged` would raise later. This leaves the targets and their folders as they are."""
    _check_targets(targets, inputs, make_parents)
    for target in targets:
        missing = _missing_parents(target)
        hidden = _hidden_folder(missing[0] if missing else target)
        try:
            for path in *missing, target:  # The file system may refuse a name.
                _make_folder(hidden / path.name, target)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def same_content(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # It goes by sizes and times, which two quick writes may share.
    return os.path.isfile(first) and os.path.isfile(second) and filecmp.cmp(first, second, shallow=False)


def _missing_parents(target: Path) -> list[Path]:
    """The outermost comes first."""
    return [parent for parent in reversed(target.parents) if not os.path.lexists(parent)]


def _make_folder(folder: Path, target: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise _cannot_write(target, error) from error


def _cannot_write(path: Path, error: OSError) -> AutodiffError:
    advice = "Free some space" if error.errno in _NO_ROOM else "Check the path and its permissions"
    return AutodiffError(f"Cannot write '{path}': {error.strerror}. {advice}, or write elsewhere.")


def _check_targets(targets: list[Path], inputs: list[Path], make_parents: bool) -> None:
    seen = set()
    for target in targets:
        try:
            _check_parents(target, make_parents)
            _check_target(target, inputs)
        except OSError as error:
            raise _cannot_write(target, error) from error
        place = target.parent.resolve() / target.name
        if place in seen:
            raise UsageError(f"Two outputs would both be written to '{target}'. Give each its own name.")
        seen.add(place)


def _check_parents(target: Path, make_parents: bool) -> None:
    if not (make_parents or target.parent.is_dir()):
        raise AutodiffError(
            f"Cannot write '{target}': the folder '{target.parent}' does not exist. Create it."
        )
    for parent in target.parents:
        if os.path.lexists(parent) and not parent.is_dir():
            raise AutodiffError(f"Cannot write '{target}': '{parent}' is not a folder. Choose another name.")


def _check_target(target: Path, inputs: list[Path]) -> None:
    if _missing_parents(target):
        target = target.parent.resolve() / target.name  # new/../model.onnx will exist once new/ does.
    if not target.exists():
        return
    # /dev/stdout is a link, which may lead to a regular file.
    if not target.is_file() or target.parent.resolve() == Path("/dev"):
        kind = "a folder" if target.is_dir() else "not a regular file"
        raise AutodiffError(f"Cannot write '{target}': it is {kind}. Name a file.")
    for source in inputs:
        if source.exists() and target.samefile(source):
            raise AutodiffError(
                f"Writing '{target}' would overwrite the input '{source}'. Choose another name."
            )


def _hidden_folder(target: Path) -> Path:
    """A folder beside the target, because a rename is atomic only within one file system.

    Not from mkdtemp: on Windows its files would take its owner-only ACL along when they are renamed.
    """
    folder = target.parent / f".autodiff-{secrets.token_hex(8)}"
    try:
        folder.mkdir()
    except OSError as error:
        raise _cannot_write(target, error) from error
    return folder


def _publish(drafts: dict[Path, Path]) -> None:
    """Move the old set out, first target first, and the new set in, first target last.

    Even a killed process then leaves no model beside another's data. Where only one file changes, it is
    swapped in one step.
    """
    target, *others = drafts
    try:
        unchanged = [path for path in others if same_content(drafts[path], path)]
        for target in unchanged:
            os.replace(drafts[target], target)  # Make goes by its time.
        drafts = {path: draft for path, draft in drafts.items() if path not in unchanged}
        old = [path for path in drafts if os.path.lexists(path)]
        new = [path for path in reversed(drafts) if drafts[path].exists()]
        with contextlib.ExitStack() as undo:
            for target in [] if old == new and len(new) == 1 else old:
                backup = Path(tempfile.mkdtemp(dir=drafts[target].parent)) / target.name
                os.replace(target, backup)
                undo.callback(os.replace, backup, target)
            for target in new:
                os.replace(drafts[target], target)
                undo.callback(os.unlink, target)
            undo.pop_all()
    except OSError as error:
        raise _cannot_write(target, error) from error


@contextlib.contextmanager
def _locked(folders: Iterable[Path]) -> Iterator[None]:
    """Make racing compiles take turns. Locking the folder itself leaves no lock file behind."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            for folder in sorted(folders):
                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    descriptor = os.open(folder, os.O_RDONLY)
                    held.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _unwind(number: int, _: FrameType | None) -> None:
    """By default these signals end the process without running any clean-up."""
    raise SystemExit(128 + number)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and its kin until the block has ended."""
    received: list[int] = []
    try:
        with handling(lambda number, _: received.append(number), STOP_SIGNALS):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


@contextlib.contextmanager
def handling(handler: Callable[[int, FrameType | None], None], numbers: Iterable[int]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
