"""Commands that cannot run inside the suite as typed, and the evidence that they are run elsewhere."""

import os
import re
import tomllib
from pathlib import PurePosixPath

from docs.manual import ROOT
from docs.terminal import require, run_program

# Scripts that download or take minutes, and the test that runs each.
_TESTS = {
    "benchmarks/data_scale.py": "tests/benchmarks/test_data_scale.py",
    "benchmarks/families.py": "tests/benchmarks/test_families.py",
    "benchmarks/fingerprints.py": "tests/benchmarks/test_fingerprints.py",
    "benchmarks/jobs": "tests/benchmarks/test_jobs.py",
    "benchmarks/large_model.py": "tests/benchmarks/test_large_model.py",
    "benchmarks/modes": "tests/benchmarks/test_modes.py",
    "benchmarks/mutation.py": "tests/benchmarks/test_mutation.py",
    "benchmarks/ranks.py": "tests/benchmarks/test_ranks.py",
    "benchmarks/run.py": "tests/benchmarks/test_run.py",
    "benchmarks/runtimes": "tests/benchmarks/test_runtimes.py",
    "benchmarks/runtimes/host_copies.py": "tests/runtime/engine/test_on_webgpu.py",
    "benchmarks/scale.py": "tests/benchmarks/test_scale.py",
    "docs/make_operators.py": "tests/passes/reporting/test_catalogue.py",
    "examples/web/build.py": "tests/examples/test_web.py",
}
_CI = ROOT / ".ci/run"
_TARGETS_IN_CI = ("demo", "lint", "test", "test-web", "test-webgpu")


def is_run_elsewhere(words):
    """Whether this is such a command. It is an error if the evidence is missing."""
    match words:
        case [".ci/run"]:
            assert os.access(_CI, os.X_OK)
        case ["python3", "-m", "venv", folder, "&&", ".", script]:
            assert script == f"{folder}/bin/activate"
            _assert_in_ci("-m venv")
        case ["python", "-m", "onnx_autodiff"]:
            _assert_in_ci("-m onnx_autodiff")
        case ["pip", "install", requirement]:
            _assert_installable(requirement)
        case ["micromamba", "create", *_, "onnxruntime-cpp", "nlohmann_json"]:
            _assert_on_the_cpp_page(words)
        case ["make", "-f", "examples/cpp/Makefile", *_] | ["build/train", *_]:
            _assert_on_the_cpp_page(words)
        case ["autodiff", "export", _, "--state", "build/state.safetensors", *_]:
            _assert_on_the_cpp_page(words)
        case ["autodiff", "train", *_, "--provider", "webgpu"]:
            _assert_in_ci("make_with_torch test-webgpu")
        case ["make", *arguments]:
            _assert_made(arguments)
        case ["autodiff", *arguments] if any(word.startswith("hf://") for word in arguments):
            assert " ".join(arguments) in (ROOT / "tests/examples/test_intents.py").read_text()
        case ["pytest", path, *_]:
            assert (ROOT / path).is_file()
            assert path.startswith("tests/"), "the suite does not collect it"
        case ["python", script, *_] | ["mpiexec", "-n", _, "python", script, *_] if script in _TESTS:
            _assert_tested(script)
        case _:
            return False
    return True


def _assert_in_ci(text):
    assert text in _CI.read_text(), f".ci/run does not run `{text}`"


def _assert_on_the_cpp_page(words):
    """That page has a test of its own, which is given the conda prefix and runs the other commands."""
    assert " ".join(words) in (ROOT / "docs/cpp.md").read_text()
    assert "docs/cpp.md" in (ROOT / "tests/examples/test_cpp.py").read_text()
    _assert_in_ci("tests/examples/test_cpp.py")


def _assert_installable(requirement):
    local = re.fullmatch(r"\.(?:\[(.+)\])?", requirement)
    assert local, f"{requirement} is not this folder, and the project is not on PyPI"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert not local[1] or set(local[1].split(",")) <= set(extras), f"{requirement} names an unknown extra"
    _assert_in_ci('pip" install')


def _assert_made(arguments):
    require(["make"])
    for target in (word for word in arguments if word.isalpha() or word in _TARGETS_IN_CI):
        recipe = run_program(["make", "--dry-run", *arguments])
        if target in _TARGETS_IN_CI:
            _assert_in_ci(f"make_with_torch {target}")
            continue
        scripts = re.findall(r"/python (\w\S+)", recipe)
        assert scripts, f"nothing runs the recipe of `make {target}`"
        for script in scripts:
            _assert_tested(script)


def _assert_tested(script):
    assert (ROOT / script).exists()
    assert script in _TESTS, f"no test is named for {script}"
    test = _TESTS[script]
    assert PurePosixPath(script).name in (ROOT / test).read_text(), f"{test} does not run {script}"
