import numpy as np
import pytest
from numpy.testing import assert_allclose
from sampling import table
from support import compile_model, f32, gradients, manifest, nodes, normal, parse, run

from onnx_autodiff import check

LACKING = {"ConstantOfShape", "IsInf", "IsNaN", "LogSoftmax", "Max", "Mean", "Min", "PRelu", "Sign", "Sum"}
ROWS = [row for rows in table().values() for row in rows if row.operators & {*LACKING, "MaxPool"}]


def assert_same_for_both_targets(source, feeds, **keywords):
    plain, respelt = (compile_model(source, tune=tune, **keywords) for tune in ("cpu", "gpu"))
    outputs = run(source, feeds)
    seeds = {y: normal(*outputs[y].shape).astype(outputs[y].dtype) for y in manifest(plain)["seeds"]}
    want = outputs | gradients(plain, feeds, seeds)
    ports = {manifest(respelt)["seeds"][y]: seed for y, seed in seeds.items()}
    found = run(respelt, feeds | ports) | gradients(respelt, feeds, seeds)
    for name, x in want.items():
        assert_allclose(found[name], x, rtol=1e-4, atol=1e-5, err_msg=name)
    return respelt


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("sample", ROWS, ids=str)
def test_respelt_operators_give_the_same_results_and_ties_go_to_the_first_place(sample, is_tied):
    feeds = sample.values | {x: np.asarray(np.round(sample.values[x])) for x in sample.wrt if is_tied}
    assert_same_for_both_targets(sample.model(dynamic=is_tied), feeds, wrt=sample.wrt, **sample.options)


def test_a_step_has_no_operator_that_the_provider_lacks(pytestconfig):
    digits = pytestconfig.rootpath / "fixtures/digits.onnx"
    step = compile_model(digits, tune="gpu", loss="cross-entropy", optimizer="adamw", clip_norm=1.0)
    assert not LACKING.intersection(node.op_type for node in nodes(step))
    assert [len(node.output) for node in nodes(step) if node.op_type == "MaxPool"] == [1]


def test_nan_and_infinity_keep_their_meaning():
    source = parse("""g (float[N] a, float[N] b) => (float[N] y, bool[N] nan, bool[N] inf, bool[N] low) {
        y = Max(a, b)  nan = IsNaN(a)  inf = IsInf(a)  low = IsInf<detect_positive=0>(a) }""")
    feeds = {"a": f32(np.nan, 1, np.inf, -np.inf), "b": f32(1, np.nan, 0, 0), "y_grad": f32(0, 0, 0, 0)}
    found = run(compile_model(source, tune="gpu"), feeds)
    for name, want in run(source, feeds).items():
        np.testing.assert_array_equal(found[name], want)


def test_a_window_of_minus_infinity_gives_its_gradient_to_an_entry_and_not_to_the_padding():
    source = """g (float[1, 1, 3] x) => (float[1, 1, 2] y) {
        y = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 0]>(x) }"""
    found = gradients(
        compile_model(source, tune="gpu"),
        {"x": np.full((1, 1, 3), -np.inf, "f")},
        {"y": f32(1, 2)[None, None]},
    )
    assert found["x"].ravel().tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("operator", "channels", "weight", "group", "is_padded"),
    [
        ("Conv", 6, (8, 6), 1, True),
        ("Conv", 3, (8, 3), 1, False),
        ("Conv", 12, (8, 12), 1, False),
        ("Conv", 4, (10, 2), 2, True),
        ("Conv", 4, (8, 2), 2, False),
        ("ConvTranspose", 4, (4, 1), 2, True),
        ("ConvTranspose", 6, (6, 1), 2, False),
    ],
)
def test_only_the_convolutions_that_it_gets_wrong_are_padded(operator, channels, weight, group, is_padded):
    shapes = f"float[2, {channels}, 5, 5] x, float[{weight[0]}, {weight[1]}, 3, 3] w"
    source = parse(f"g ({shapes}) => (float[2, C, H, W] y) {{ y = {operator}<group={group}>(x, w) }}")
    feeds = {"x": normal(2, channels, 5, 5), "w": normal(*weight, 3, 3)}
    assert_same_for_both_targets(source, feeds)
    for_input = assert_same_for_both_targets(source, feeds, wrt="x")
    assert any(x.op_type == "Pad" for x in nodes(for_input)) == is_padded


def test_the_check_allows_for_rounding_where_the_model_is_sure_of_every_label():
    source = "g (float[N, 1] x) => (float[N, 3] y) <float[1, 3] w = {15, 0, -1}> { y = MatMul(x, w) }"
    model = compile_model(source, loss="cross-entropy", tune="gpu")
    assert check(model, {"x": f32(1, 1.02)[:, None], "y_target": np.array([0, 0])}).status != "failed"


@pytest.mark.parametrize("optimizer", ["adamw,beta2=0.9999", "adam,beta1=0", "adamax", "lamb"])
def test_an_update_needs_no_float64_and_loses_no_digit_that_counts(optimizer):
    source = "g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {1e-3, 2e-3}> { y = Mul(x, w) }"
    plain, narrow = (compile_model(source, loss="mse", optimizer=optimizer, tune=x) for x in ("cpu", "gpu"))
    assert 11 not in [x.i for node in nodes(narrow) for x in node.attribute if x.name == "to"]
    for step in 0, 1, 290, 310, 10**5:
        feeds = {"x": normal(3, 2), "y_target": normal(3, 2, seed=1), "step": np.array(step)}
        feeds |= {x.name: f32(1, 1) for x in plain.graph.input if x.name.startswith("w_")}
        moved = [run(model, feeds)["w_next"] - f32(1e-3, 2e-3) for model in (plain, narrow)]
        assert_allclose(*moved, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("rows", ["2", "N"])
def test_many_parts_are_sliced_and_not_split(rows):
    source = parse(
        f"g (float[{rows}] x) => (float[M] y) {{ s = Sin(x)  y = Concat<axis=0>({', '.join('xs' * 5)}) }}"
    )
    assert all(
        node.op_type != "Split" for node in nodes(assert_same_for_both_targets(source, {"x": normal(2)}))
    )


@pytest.mark.parametrize("flags", [{"accumulate": 2}, {"precision": "float16", "clip_norm": 1.0}])
def test_an_update_selects_its_state_without_a_branch(flags):
    source = "g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
    step = compile_model(source, loss="mse", optimizer="adamw", tune="gpu", **flags)
    assert all(node.op_type != "If" for node in nodes(step))
    assert "update matches its formula" in check(step).reason
