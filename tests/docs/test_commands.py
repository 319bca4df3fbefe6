"""Runs every block of every page, in order."""

import doctest
import json
import re
from pathlib import Path

import pytest
from docs.elsewhere import is_run_elsewhere
from docs.manual import PAGES, ROOT, Block, Page
from docs.terminal import require, run_line, run_program, words_of
from support import assert_gradients_match, compile_model, served_nodes

from docs import stand_ins
from onnx_autodiff.compiler.autodiff.registry import MATCHERS, RULES

pytestmark = pytest.mark.usefixtures("checkout")

RULE_PAGE = Page(ROOT / "docs/add-a-rule.md")
# Pictures, files, and programs for other runtimes.
NOT_RUN = ("text", "js", "csharp", "java", "cpp")
# Exporters that are too heavy to install for the suite. A block that imports one has only its syntax checked.
HEAVY_IMPORT = re.compile(r"^(?:import|from) (?:keras|jax2onnx|skl2onnx)\b", re.MULTILINE)


def run_command(line):
    words = words_of(line)
    if words and not is_run_elsewhere(words):
        run_line(line)


def run_console(text):
    before, *entries = re.split(r"^\$ ", text, flags=re.MULTILINE)
    assert not before, "a console block starts with a command"
    for entry in entries:
        line, _, shown = entry.partition("\n")
        printed = run_line(line)
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), f"It prints\n{printed}"


def run_block(block, names):
    joined = block.text.replace("\\\n", "")
    match block.language:
        case "sh":
            for line in joined.splitlines():
                run_command(line)
        case "console":
            run_console(joined)
        case "python" if HEAVY_IMPORT.search(block.text):
            compile(block.text, "<block>", "exec")
        case "python":
            names.update(stand_ins.names_for(block.text))
            exec(block.text, names)
        case "make":
            require(["make"])
            run_program(["make", "-f", "-", "build/model.onnx"], stdin=block.text)
            assert Path("build/model.onnx").exists()
        case "json":
            json.loads(block.text)
        case language:
            assert language in NOT_RUN, f"no test runs a block in the language '{language}'"
    if block.title:
        Path(block.title).write_text(block.text)


def run_page(page):
    """Returns what its Python blocks define. A block that lacks a dependency does not stop the others."""
    stand_ins.write_files(page)
    names, skipped = {}, []
    for block in page.blocks:
        try:
            run_block(block, names)
        except pytest.skip.Exception as reason:
            skipped.append(f"line {block.line} {reason}")
        except Exception as error:
            error.add_note(f"In the block at {page}:{block.line}")
            raise
    if skipped:
        pytest.skip(f"{page}: {'; '.join(skipped)}. Its other blocks passed")
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if page.blocks and page != RULE_PAGE], ids=str)
def test_the_blocks_run(page):
    run_page(page)


def test_the_example_of_a_rule_passes_its_sample(monkeypatch):
    monkeypatch.delitem(RULES, "LogSoftmax")  # The page's own takes its place.
    for name in "Div", "Mul":
        monkeypatch.setitem(MATCHERS, name, list(MATCHERS[name]))
    names = run_page(RULE_PAGE)
    assert RULES["LogSoftmax"].function is names["log_softmax"]
    (sample,) = names["SAMPLES"]
    source = sample.model(dynamic=True)
    assert_gradients_match(source, compile_model(source, wrt=sample.wrt), sample.values, sample.step)
    softsign = """g (float[3] x) => (float[3] y) <float one = {1}>
        { a = Abs(x)  d = Add(a, one)  [end] y = Div(x, d) }"""
    assert served_nodes(compile_model(softsign)) == {"end"}


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_other_programs_named_in_the_text_are_run_elsewhere(page):
    for span in page.spans:
        if re.match(r"(make|pip|pytest|python3?) |\.ci/", span):
            assert is_run_elsewhere(words_of(span)), f"no test runs `{span}`"


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("sh", "cargo build", "No test runs"),
        ("sh", "python benchmarks/new.py", "No test runs"),
        ("sh", "autodiff missing.onnx -o train.onnx", "missing.onnx"),
        ("sh", "pip install '.[jax]'", "unknown extra"),
        ("sh", "pip install 'onnx-autodiff[plot]'", "not on PyPI"),
        ("sh", "make release", "release"),
        ("console", "$ autodiff ops relu\n2 operators\n...\n", "It prints"),
        ("bash", "autodiff ops", "language 'bash'"),
        ("", "autodiff ops", "language ''"),
    ],
)
def test_a_wrong_or_unknown_block_fails(language, text, complaint):
    with pytest.raises((AssertionError, pytest.fail.Exception), match=complaint):
        run_block(Block(language, text, line=1, title=None), {})
