import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import compile_model, f32, manifest, parse, run

from onnx_autodiff import AutodiffError, Trainer
from onnx_autodiff.cli.main import main

LOOKUP = """g (int64[N] rows) => (float cost, float[N] picked) <float[3] w = {1, 2, 3}>
{ picked = Gather(w, rows)  cost = ReduceSumSquare<keepdims=0>(picked) }"""
ALL = {"rows": np.arange(3)}


@pytest.fixture(scope="module")
def model():
    return compile_model(LOOKUP, of="cost", optimizer="sgd,lr=0.25,momentum=0.5")


def test_steps_equal_feeding_the_state_back_by_hand(model):
    trainer, state = Trainer(model, threads=1), {}
    state.update(trainer.state)
    for rows in [0, 1], [2], [0, 1, 2], [1, 1]:
        batch = {"rows": np.array(rows)}
        results, expected = trainer.step(batch), run(model, state | batch)
        state = {name: expected[output] for name, output in manifest(model)["state"].items()}
        assert list(results) == ["cost", "picked"]
        assert_array_equal(results["picked"], expected["picked"])
        np.testing.assert_equal(dict(trainer.state), state)


def test_no_array_is_shared_with_the_caller(model):
    trainer, given = Trainer(model), f32(4, 5, 6)
    trainer.state["w"] = given
    read, first = trainer.state["w"], trainer.step(ALL)
    trainer.state["w"][:] = 0
    assert_allclose(trainer.step(ALL)["picked"], [2, 2.5, 3])
    trainer.step(ALL)
    for array in given, read, first["picked"]:
        assert_array_equal(array, [4, 5, 6])


def test_an_input_that_is_also_an_output_keeps_its_value():
    text = """g (float[3] x) => (float cost, float[3] w, float[3] x) <float[3] w = {1, 2, 3}>
    { y = Mul(x, w)  cost = ReduceSum<keepdims=0>(y) }"""
    trainer = Trainer(compile_model(text, of="cost", optimizer="sgd,lr=1"))
    first = trainer.step({"x": f32(1, 1, 1)})
    for _ in range(3):
        trainer.step({"x": f32(5, 5, 5)})
    np.testing.assert_equal(first, {"cost": 6, "w": [1, 2, 3], "x": [1, 1, 1]})


def test_an_optional_input_returns_to_its_default(model):
    trainer = Trainer(model)
    for _ in range(2):
        trainer.step(ALL | {"learning_rate": 0.0})
    assert_array_equal(trainer.state["w"], [1, 2, 3])
    trainer.step(ALL)
    assert_allclose(trainer.state["w"], f32(1, 2, 3) * (1 - 0.25 * 2 * 1.75))


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"rows": np.array([7])}, "out of data bounds"),
        ({}, "lack 'rows'"),
        ({"row": [0]}, "Did you mean 'rows'"),
        (ALL | {"w": f32(1, 1, 1)}, "is state"),
        ([0], "maps input names"),
    ],
)
def test_a_failed_step_changes_nothing(model, batch, words):
    trainer, twin = Trainer(model), Trainer(model)
    trainer.step(ALL)
    with pytest.raises(AutodiffError, match=words):
        trainer.step(batch)
    trainer.step(ALL)
    twin.step(ALL)
    twin.step(ALL)
    np.testing.assert_equal(dict(trainer.state), dict(twin.state))


def test_the_state_is_a_dict_that_checks_writes(model):
    trainer = Trainer(model)
    trainer.state = {"w": np.zeros(3), "step": 5}
    assert (trainer.state["w"].dtype, trainer.state["step"]) == (np.float32, 5)
    assert trainer.state.get("absent") is None
    for name, value, words in ("w", np.zeros(2), "shape"), ("step", 0.5, "type"), ("steps", 1, "'step'"):
        with pytest.raises(AutodiffError, match=words):
            trainer.state[name] = value
    with pytest.raises(AutodiffError, match="cannot be removed"):
        del trainer.state["w"]


def test_state_of_a_dynamic_shape_must_be_written_first():
    text = "g (float[N] x) => (float cost) { cost = ReduceSumSquare<keepdims=0>(x) }"
    trainer = Trainer(compile_model(text, wrt="x", optimizer="sgd,lr=0.25,momentum=0.5"))
    with pytest.raises(AutodiffError, match="'x' has a dynamic shape"):
        trainer.step({})
    trainer.state["x"] = f32(4, 8)
    assert [trainer.step({})["cost"] for _ in range(4)] == [80, 20, 0, 5]


def test_an_output_may_be_a_sequence():
    text = """g (float[2] x) => (float[2] y, seq(float[2]) both)
    { y = Neg(x)  both = SequenceConstruct(x, y) }"""
    results = Trainer(compile_model(text, of="y")).step({"x": f32(1, 2), "y_grad": f32(1, 1)})
    assert_array_equal(results["both"], [[1, 2], [-1, -2]])


def test_weights_as_inputs_come_from_the_file_beside_the_model(tmp_path):
    source, step = tmp_path / "model.onnx", tmp_path / "step.onnx"
    onnx.save(parse(LOOKUP), source)
    flags = ["--of", "cost", "--optimizer", "sgd,lr=0.25", "--weights", "inputs", "--no-check"]
    assert main([str(source), "-o", str(step), *flags]) == 0
    trainer = Trainer(step)
    trainer.step(ALL)
    assert_allclose(trainer.state["w"], [0.5, 1, 1.5])
    with pytest.raises(AutodiffError, match="--weights inputs"):
        Trainer(onnx.load(step))


def test_wrong_arguments_are_explained(model):
    assert Trainer(model, provider="cpu").step(ALL)["cost"] == 14
    with pytest.raises(AutodiffError, match="no provider 'abacus'"):
        Trainer(model, provider="abacus")
    with pytest.raises(AutodiffError, match="threads"):
        Trainer(model, threads=-1)
    with pytest.raises(AutodiffError, match="not a training model"):
        Trainer(parse(LOOKUP))
