"""Single files of a repository on the Hugging Face hub, through huggingface_hub and its cache."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from logging import ERROR
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.extras import require_extra
from onnx_autodiff.compiler.hub.layout import stays_inside

_ADDRESS = re.compile(
    r"hf://?(?:models/)?(?!datasets/|spaces/|buckets/)(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_LOG_IN = "log in with 'hf auth login' or set HF_TOKEN"


def hub_address(name: str | os.PathLike[str]) -> str | None:
    """`name` as hf://..., or None for a local path. `Path` makes one slash of the two."""
    text = name.as_posix() if isinstance(name, Path) else os.fspath(name)
    return f"hf://{text.removeprefix('hf:').lstrip('/')}" if text.startswith("hf:/") else None


class Repository:
    """One commit of a model's repository. Where the hub cannot be reached, the cache stands in for it."""

    def __init__(self, address: str, *, quiet: bool) -> None:
        parts = _ADDRESS.fullmatch(address)
        if parts is None or not stays_inside(parts["path"] or ""):
            raise UsageError(
                f"'{address}' is not the address of a model. Write hf://OWNER/REPO[@REVISION][/PATH.onnx]."
            )
        require_extra("data", "huggingface_hub", f"Reading '{address}'")
        self.address, self.path = address, PurePosixPath(parts["path"] or "")
        self._id, self._revision = parts["id"], unquote(parts["revision"] or "main")
        self._quiet = quiet
        self._unreachable: Exception | None = None
        self.files = self._list()

    def fetch(self, name: str) -> Path:
        """The file's place in the cache, where the repository's folders are repeated."""
        from huggingface_hub import hf_hub_download

        is_offline = self._unreachable is not None
        with self._asking(f"'{name}' of '{self.address}'"):
            path = Path(hf_hub_download(self._id, name, revision=self._revision, local_files_only=is_offline))
        # The other files come from this commit, even if the branch moves meanwhile.
        self._revision = path.parents[name.count("/")].name
        return path

    def require_online(self) -> None:
        """Call this before saying that a file is missing, since the cache may hold only some."""
        if self._unreachable is not None:
            raise AutodiffError(
                f"'{self.address}' is not in the cache, or not all of it, and the hub cannot be reached: "
                f"{_reason(self._unreachable)}. Check the connection and HF_HUB_OFFLINE, or name a folder."
            ) from self._unreachable

    def _list(self) -> list[str]:
        from huggingface_hub import constants, list_repo_files, model_info, snapshot_download
        from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

        with self._asking(f"'{self.address}'"):
            try:
                # The listing would try again for 20 seconds before the cache got its turn.
                model_info(self._id, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                return list_repo_files(self._id, revision=self._revision)
            except Exception as error:  # Which library makes the connection depends on the version.
                if isinstance(error, HFValidationError) or _status(error) in (401, 403, 404):
                    raise
                self._unreachable = error
            try:
                cached = snapshot_download(
                    self._id, revision=self._revision, allow_patterns=[], local_files_only=True
                )
            except LocalEntryNotFoundError:
                return []
        return sorted(x.relative_to(cached).as_posix() for x in Path(cached).rglob("*") if x.is_file())

    @contextlib.contextmanager
    def _asking(self, subject: str) -> Iterator[None]:
        try:
            with _silenced() if self._quiet else contextlib.nullcontext():
                yield
        except Exception as error:
            self.require_online()
            raise AutodiffError(f"Cannot download {subject}: {self._explain(error)}.") from error

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return f"the model is gated. Accept its terms on its page, then {_LOG_IN}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"there is no revision '{self._revision}'. Name a branch, a tag or a commit"
        if isinstance(error, errors.HFValidationError):
            return f"{_reason(error)}. Check the name"
        if _status(error) in (401, 403, 404):
            return f"it does not exist, or it is private. Check the name; for a private model, {_LOG_IN}"
        if isinstance(error, OSError) and error.filename is not None:
            return f"{_reason(error)}. Make room in the cache, or set HF_HOME to another folder"
        return f"{_reason(error)}. Check the connection and the free space, and try again"


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if a server answered."""
    status: int | None = getattr(getattr(error, "response", None), "status_code", None)
    return _status(error.__cause__) if status is None and error.__cause__ else status


def _reason(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    from huggingface_hub.utils import logging
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with contextlib.ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(ERROR)
        if not are_progress_bars_disabled():
            restore.callback(enable_progress_bars)
            disable_progress_bars()
        yield
