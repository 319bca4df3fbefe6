import dataclasses
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import f32, names, normal, parse

from onnx_autodiff import Trainer
from onnx_autodiff.cli.commands.compile import compile_command
from onnx_autodiff.compiler.autodiff.registry import RULES, Rule
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import stage_count
from onnx_autodiff.runtime.check.report import Report

FIXTURES = Path(__file__).parents[3] / "fixtures"


def test_every_option_has_a_flag():
    flags = {parameter.name for parameter in compile_command.params}
    internal = {"split", "replicated", "resumed_state", "head_pool", "head_lr_scale", "tie_embeddings"}
    internal |= {"feeding", "lora_spares_head", "adapter", "inexact"}
    assert {field.name for field in dataclasses.fields(Options)} - flags == internal


def test_the_summary_says_what_is_trained_left_out_fed_and_checked(autodiff):
    done = autodiff("model.onnx", "-o", "t.onnx")
    assert (done.status, done.out) == (0, "")
    for words in "2 tensors, 6 parameters", "a rank-0 constant: scale", "y_grad  float[N, 2]", "passed":
        assert words in done.err
    assert "\x1b" not in done.err


def test_quiet_json_is_the_result_alone(autodiff):
    done = autodiff("model.onnx", "-o", "t.onnx", "--freeze", "b", "--json", "--quiet")
    assert done.err == ""
    assert done.json["gradients"] == {"w": "w_grad"}
    assert done.json["left_out"] == {"b": "frozen", "scale": "a rank-0 constant"}
    assert done.json["check"]["status"] == "passed"


def test_the_digit_classifier_passes_the_check(autodiff):
    done = autodiff(FIXTURES / "digits.onnx", "-o", "t.onnx", "--strict", "--json")
    assert (done.status, len(done.json["gradients"])) == (0, 8)


def test_a_failed_check_writes_nothing(autodiff, files, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", Rule(lambda s, g, x: iter([(x, g * 2.0)])))
    Path("t.onnx").write_text("earlier")
    done = autodiff("model.onnx", "-o", "t.onnx", "--depfile", "t.d", "--weights", "inputs", "--json")
    assert (done.status, done.json["check"]["tensors"]["w"]["verdict"]) == (3, "failed")
    assert (files(), Path("t.onnx").read_text()) == (["t.onnx"], "earlier")


@pytest.mark.parametrize(
    ("flags", "status", "written"), [(["--quiet"], 0, ["t.onnx"]), (["--strict"], 3, [])]
)
def test_an_inconclusive_check_warns_unless_strict(autodiff, files, monkeypatch, flags, status, written):
    report = Report("inconclusive", "It ran out of time.")
    monkeypatch.setattr("onnx_autodiff.runtime.jobs.compile.check_files", lambda *_, **__: report)
    done = autodiff("model.onnx", "-o", "t.onnx", *flags)
    assert (done.status, files()) == (status, written)
    assert report.reason in done.err


def test_weights_as_inputs_go_to_a_file_that_leaves_when_stale(autodiff, files):
    assert autodiff("model.onnx", "-o", "t.onnx", "--weights", "inputs", "--strict").status == 0
    np.testing.assert_array_equal(safetensors.numpy.load_file("t.onnx.safetensors")["b"], f32(0.5, -0.5))
    assert Path("t.onnx.safetensors").stat().st_mode == Path("t.onnx").stat().st_mode
    autodiff("model.onnx", "-o", "t.onnx", "--no-check")
    assert files() == ["t.onnx"]


@pytest.mark.parametrize("weights", ["initializers", "inputs"])
def test_a_split_step_writes_two_models_that_check_together(autodiff, weights):
    step = ["model.onnx", "--loss", "mse", "--weights", weights, "--strict"]
    assert "--update needs an --optimizer" in autodiff(*step, "-o", "g.onnx", "--update", "u.onnx").err
    assert autodiff(*step, "-o", "g.onnx", "--update", "u.onnx", "--optimizer", "sgd").status == 0
    assert names(onnx.load("g.onnx").graph.output) == ["y", "loss", "loss_count", "w_grad", "b_grad"]
    assert names(onnx.load("u.onnx").graph.output) == ["w_next", "b_next", "step_next"]
    assert autodiff("check", "g.onnx", "--update", "u.onnx", "--strict").status == 0
    assert "This is the update model" in autodiff("check", "u.onnx", "--update", "g.onnx").err
    assert list(Trainer("u.onnx").state) == ["w", "b", "step"]
    assert "--update FILE" in autodiff("check", "g.onnx").err
    autodiff(*step, "-o", "g2.onnx", "--update", "u2.onnx", "--optimizer", "adam")
    assert "not of one compilation" in autodiff("check", "g.onnx", "--update", "u2.onnx").err


def test_a_wrong_gradient_fails_a_split_step(autodiff, files, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", Rule(lambda s, g, x: iter([(x, g * 2.0)])))
    done = autodiff("model.onnx", "-o", "g.onnx", "--update", "u.onnx", "--loss", "mse", "--optimizer", "sgd")
    assert (done.status, files()) == (3, [])


def test_a_split_writes_two_models_that_check_together(autodiff):
    done = autodiff("model.onnx", "-o", "f.onnx", "--backward", "b.onnx", "--strict")
    assert "feed new values to both" in done.err
    assert names(onnx.load("b.onnx").graph.output) == ["w_grad", "b_grad"]
    assert autodiff("check", "f.onnx", "--backward", "b.onnx", "--strict").status == 0


def test_external_data_and_the_inputs_count_as_read(autodiff, files):
    model = parse("g (float[N, 40] x) => (float[N, 40] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(40, 40), "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="w.bin")
    np.savez("in.npz", x=normal(3, 40))
    assert autodiff("model.onnx", "-o", "t.onnx", "--inputs", "in.npz", "--depfile", "t.d").status == 0
    assert files() == ["in.npz", "t.d", "t.onnx", "t.onnx.data", "w.bin"]
    assert Path("t.d").read_text().startswith("t.onnx: model.onnx w.bin in.npz\n")
    for written in ("-o", "w.bin"), ("-o", "t.onnx", "--depfile", "in.npz"):
        assert "overwrite" in autodiff("model.onnx", *written, "--inputs", "in.npz").err


def test_verbose_and_dump_show_each_pass_and_change_nothing(autodiff):
    autodiff("model.onnx", "-o", "plain.onnx", "--no-check")
    done = autodiff("model.onnx", "-o", "t.onnx", "--no-check", "--verbose", "--dump", "passes")
    assert all(name in done.err for name in ("load", "check modifying ops", "grow and sum", "stitch", "emit"))
    dumps = sorted(Path("passes").iterdir())
    assert len(dumps) == stage_count(Options()) + 1
    assert dumps[-1].read_bytes() == Path("t.onnx").read_bytes() == Path("plain.onnx").read_bytes()
