import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import LOCAL, count, manifest, parse, runner

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.passes.step.stateless_rng import use_stateless_rng

SIZE = 40_000
ONES = np.ones(SIZE, np.float32)
SETTINGS = "ratio = Constant<value = float {0.25}>()  on = Constant<value = bool {1}>()"


def keyed(text):
    """The compiled model, and a function from a step's number to its outputs."""
    result = compile_source(load_model(parse(text)), Options(wrt=("x",), of=("y",)))
    keys = use_stateless_rng(result.model, pytest.fail)
    model = to_proto(result.model)
    run = runner(model)
    return model, lambda step: run({"x": ONES, "y_grad": ONES} | keys.feeds(0, step))


def assert_unrelated(*draws):
    correlations = np.corrcoef(draws) - np.eye(len(draws))
    assert np.abs(correlations).max() < 4 / np.sqrt(SIZE)


def test_onnxruntime_replays_its_draws_in_each_session():
    model = parse("g () => (float[8] y) { y = RandomUniform<shape = [8], seed = 1.0>() }")
    run = runner(model)
    first, second = run({})["y"], run({})["y"]
    assert not np.array_equal(first, second)
    assert_array_equal(runner(model)({})["y"], first)


def test_dropout_depends_on_the_step_alone_and_its_gradient_follows():
    model, step = keyed(f"g (float[N] x) => (float[N] y) {{ {SETTINGS}  y = Dropout(x, ratio, on) }}")
    first, second = step(0), step(1)
    assert count(model, "Dropout") == 0
    assert_array_equal(step(0)["y"], first["y"])
    assert_allclose(np.unique(first["y"]), [0, 4 / 3])
    assert abs(first["y"].mean() - 1) < 0.01
    assert_allclose(first[manifest(model)["gradients"]["x"]], first["y"])
    assert_unrelated(first["y"], second["y"], *(np.roll(first["y"], lag) for lag in (1, 2, 64, 4096)))


@pytest.mark.parametrize(
    ("nodes", "mean", "deviation"),
    [
        ("z = RandomUniformLike<low = 1.0, high = 3.0>(x)", 2, 3**-0.5),
        (f"z = RandomUniform<shape = [{SIZE}]>()", 0.5, 12**-0.5),
        ("z = RandomNormalLike<mean = 1.0, scale = 0.5>(x)", 1, 0.5),
        (f"z = RandomNormal<shape = [{SIZE}]>()", 0, 1),
        ("k = Constant<value = float {0.2}>()  p = Mul(x, k)  z = Bernoulli(p)", 0.2, 0.4),
        (
            f"""p = Constant<value = float[1, 2] {{0, 1.386294}}>()  i = Multinomial<sample_size = {SIZE}>(p)
            row = Cast<to = 1>(i)  z = Squeeze(row)""",
            0.8,
            0.4,
        ),
    ],
)
def test_each_distribution_is_kept(nodes, mean, deviation):
    _, step = keyed(f"g (float[N] x) => (float[N] y) {{ {nodes}  y = Mul(x, z) }}")
    y = step(0)["y"]
    assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.02)
    assert_array_equal(step(0)["y"], y)


def test_each_call_and_each_iteration_draws_anew():
    _, step = keyed(
        f"""g (float[N] x) => (float[N] y, float[N] other, float[2, N] looped, float[2, N] scanned)
        <int64 two = {{2}}, bool go = {{1}}, int64[2] twice = {{1, 2}}> {{
            y = local.drop(x)  other = local.drop(x)
            looped = Loop(two, go) <body = b (int64 i, bool c) => (bool c2, float[N] z)
                {{ c2 = Identity(c)  z = local.drop(x) }}>
            scanned = Scan(twice) <num_scan_inputs = 1, body = s (int64 e) => (float[N] v)
                {{ v = RandomNormalLike(x) }}>
        }}
        {LOCAL} drop (a) => (b) {{ {SETTINGS}  b = Dropout(a, ratio, on) }}"""
    )
    found = step(3)
    assert_unrelated(found["y"], found["other"], *found["looped"], *found["scanned"])
    np.testing.assert_equal(step(3), found)
