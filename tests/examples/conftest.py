import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def examples(pytestconfig, tmp_path, monkeypatch):
    """The folder of examples. The test itself runs in an empty one."""
    monkeypatch.chdir(tmp_path)
    return pytestconfig.rootpath / "examples"


@pytest.fixture
def script(examples, monkeypatch, capsys):
    """Runs an example as a program. Returns what it defined, and the lines that it `printed`."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        defined = runpy.run_path(str(examples / name), run_name="__main__")
        return SimpleNamespace(**defined, printed=capsys.readouterr().out.splitlines())

    return run


@pytest.fixture
def command_on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
