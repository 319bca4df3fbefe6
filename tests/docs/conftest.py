import os
import shutil
import sys
from pathlib import Path

import pytest
from docs.manual import ROOT


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Works in a folder that looks like a fresh clone, with the environment activated."""
    for name in "fixtures", "examples":
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in "Makefile", "pyproject.toml":
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("MAKEFLAGS", raising=False)  # Those of the `make test` that may be running this.
