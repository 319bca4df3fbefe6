"""Runs a line of the manual as a reader's shell would."""

import contextlib
import io
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest

from onnx_autodiff.cli.main import main

_SHELL_PROGRAMS = ("autodiff", "jq", "mpiexec")
# The examples that are quick enough to run, and the packages that they need.
_EXAMPLES = {
    "examples/forces.py": [],
    "examples/grad_cam.py": ["matplotlib"],
    "examples/plain_loop.py": [],
}


def words_of(line):
    return shlex.split(line, comments=True)


def require(programs=(), packages=()):
    missing = [x for x in programs if not shutil.which(x)] + [x for x in packages if not find_spec(x)]
    if missing:
        pytest.skip(f"needs {' and '.join(missing)}")


def run_program(arguments, stdin=""):
    done = subprocess.run(
        arguments, input=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def run_line(line):
    """What the line prints. Where it can, it runs in this process, which has paid for the imports."""
    plain = not {">", "|", "&&", ";"} & set(words_of(line))
    match words_of(line):
        case ["autodiff", *arguments] if plain:
            with _printed() as output:
                status = main(arguments)
            assert status == 0, output.getvalue()
        case ["python", script, *arguments] if plain and script in _EXAMPLES:
            require(packages=_EXAMPLES[script])
            with _printed() as output, mock.patch.object(sys, "argv", [script, *arguments]):
                runpy.run_path(script, run_name="__main__")
        case [program, *_] if program in _SHELL_PROGRAMS:
            require(["bash", program], ["mpi4py"] if program == "mpiexec" else [])
            return run_program(["bash", "-e", "-o", "pipefail", "-c", line])
        case _:
            pytest.fail(f"No test runs `{line}`. Add it to terminal.py or elsewhere.py in tests/docs.")
    return output.getvalue()


@contextlib.contextmanager
def _printed():
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        yield output
