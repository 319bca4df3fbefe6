import pytest

from onnx_autodiff.cli.main import autodiff as group


@pytest.mark.parametrize("name", group.commands)
def test_help_opens_with_an_example_and_lists_every_flag(autodiff, name):
    shown = autodiff(name, "--help").out
    assert "      autodiff " in "\n".join(shown.splitlines()[:8])
    assert [
        x
        for parameter in group.commands[name].params
        for x in parameter.opts
        if x[0] == "-" and x not in shown
    ] == []
    assert "<=" not in shown
