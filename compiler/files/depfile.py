"""The files that a compile read, as a rule for Make."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from onnx_autodiff.compiler.errors import AutodiffError

# Make has no dependable way to quote these. It takes a name that ends in ")" for a member of an archive.
_UNQUOTABLE = re.compile(r"[\x00-\x1f\x7f\\;|]|\)$|&$")


def make_rule(targets: Sequence[Path], sources: Sequence[Path]) -> bytes:
    """Each source also gets an empty rule, so that deleting one does not stop the build."""
    rule = f"{' '.join(map(_target, targets))}: {' '.join(map(_quoted, sources))}"
    return os.fsencode("".join(f"{line}\n" for line in [rule, *(f"{_target(path)}:" for path in sources)]))


def _quoted(path: Path) -> str:
    name = path.as_posix()
    if found := _UNQUOTABLE.search(name):
        raise AutodiffError(f"Make cannot read the {found[0]!r} in {name!r}. Rename it, or drop --depfile.")
    # A bare "=" would turn the rule into an assignment, and no backslash prevents that.
    return re.sub(r"[ #:*?\[]", r"\\\g<0>", name).replace("$", "$$").replace("=", "$(strip =)")


def _target(path: Path) -> str:
    return _quoted(path).replace("%", r"\%")
