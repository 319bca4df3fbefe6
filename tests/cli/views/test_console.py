import sys

import onnx
import pytest

from onnx_autodiff.cli.views.console import Console

ODD = "[bold]é\x1b[2J\n" + "long" * 40


@pytest.mark.parametrize("words", ["inspect model.onnx", "model.onnx -o t.onnx --no-check"])
def test_names_are_printed_as_text_and_whole(autodiff, words):
    model = onnx.load("model.onnx")
    model.graph.initializer[0].name = model.graph.node[0].input[1] = ODD
    onnx.save(model, "model.onnx")
    done = autodiff(*words.split())
    assert r"[bold]é\x1b[2J\n" + "long" * 40 in done.out + done.err


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_told_otherwise(capsys, monkeypatch, no_color, coloured):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", no_color)
    Console().warn("Careful.")
    assert ("\x1b[" in capsys.readouterr().err) == coloured


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_progress(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with Console().progress("Checking") as advance:
        advance(1, 2)
    assert ("Checking" in capsys.readouterr().err) == is_terminal
