import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, normal, parse

from onnx_autodiff import AutodiffError, Derivatives, differentiate

WEIGHT = "<float[3, 2] w = {1, -2, 0.5, 1, -1, 0.3}>"
LAYER = f"g (float[N, 3] x) => (float[N, 2] y) {WEIGHT} {{ z = MatMul(x, w)  y = Tanh(z) }}"
X, TARGET, BOTH = normal(4, 3), normal(4, 2), ["x", "w"]


def alone(source, inputs, **given):
    """The results for each example as a batch of one, from a model without `per_example`."""
    tangents = given.pop("tangents", None)
    function = Derivatives(compile_model(source, **given))
    rows = [{name: x[i : i + 1] for name, x in inputs.items()} for i in range(4)]
    return [function(row, tangents=tangents and {"w": tangents["w"], "x": row["x"]}) for row in rows]


@pytest.mark.parametrize("batch", ["N", "1", "4"])
def test_a_weights_gradient_gains_the_axis_and_an_inputs_keeps_it(batch):
    inputs = {"x": X, "y_target": TARGET}
    found = Derivatives(compile_model(LAYER.replace("N", batch), per_example=True, loss="mse", wrt=BOTH))(
        inputs
    )
    rows = alone(LAYER, inputs, loss="mse", wrt=BOTH)
    assert_allclose(found.gradients["w"], [row.gradients["w"] for row in rows], atol=1e-6)
    assert_allclose(found.gradients["x"], [row.gradients["x"][0] for row in rows], atol=1e-6)
    assert_allclose(found.outputs["loss"], ((found.outputs["y"] - TARGET) ** 2).mean(1), atol=1e-6)


def test_a_hessian_has_the_axis_once():
    inputs, options = {"x": X, "y_target": TARGET}, {"mode": "hessian", "loss": "mse", "wrt": BOTH}
    found = Derivatives(compile_model(LAYER, per_example=True, **options))(inputs).hessians
    rows, shapes = alone(LAYER, inputs, **options), {"x": (3,), "w": (3, 2)}
    for a in BOTH:
        for b in BOTH:
            want = np.reshape([row.hessians[a][b] for row in rows], (4, *shapes[a], *shapes[b]))
            assert found[a][b].shape == want.shape
            assert_allclose(found[a][b], want, atol=1e-5)


def test_examples_share_the_tangent_of_a_weight():
    inputs, options = {"x": X, "y_target": TARGET}, {"mode": "hvp", "loss": "mse", "wrt": BOTH}
    tangents = {"x": X, "w": normal(3, 2)}
    found = Derivatives(compile_model(LAYER, per_example=True, **options))(inputs, tangents=tangents)
    rows = alone(LAYER, inputs, tangents=tangents, **options)
    assert_allclose(found.hvps["w"], [row.hvps["w"] for row in rows], atol=1e-5)


@pytest.mark.parametrize(
    ("declared", "body", "laid_out"),
    [
        ("2, N", "y = Transpose(z)", lambda z: z.T),
        ("M", "flat = Constant<value_ints=[-1]>()  y = Reshape(z, flat)", np.ravel),
    ],
)
def test_outputs_and_seeds_keep_their_layout(declared, body, laid_out):
    source = f"g (float[N, 3] x) => (float[{declared}] y) {WEIGHT} {{ z = MatMul(x, w)  {body} }}"
    found = Derivatives(compile_model(source, per_example=True))({"x": X}, seeds={"y": laid_out(TARGET)})
    assert_allclose(found.outputs["y"], laid_out(X @ [[1, -2], [0.5, 1], [-1, 0.3]]), atol=1e-6)
    assert_allclose(found.gradients["w"], X[:, :, None] * TARGET[:, None], atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_mixing_is_tested_inside_a_function():
    def calling(body):
        return f"""g (float[N, 3] x) => (float[N, 2] y) {WEIGHT} {{ y = local.Layer(x, w) }}
        <domain: "local", opset_import: ["": 18]> Layer (x, w) => (y) {{
            z = MatMul(x, w)  h = {body}(z)  y = Sin(h)
        }}"""

    differentiate(parse(calling("Tanh")), per_example=True)
    with pytest.warns(UserWarning, match="batch affect each other"):
        differentiate(parse(calling("Softmax<axis=0>")), per_example=True)


def test_each_example_draws_its_own_random_numbers():
    source = """g (float[N, 50] x) => (float[N, 50] y) <float w = {2}> {
        shape = Shape(x)  zeros = ConstantOfShape(shape)  r = RandomNormalLike(zeros)  y = Mul(r, w) }"""
    model = compile_model(source, per_example=True, wrt="w")
    found = Derivatives(model)({"x": normal(2, 50)}, seeds={"y": np.ones((2, 50))})
    assert not np.allclose(*found.outputs["y"])
    assert_allclose(2 * found.gradients["w"], found.outputs["y"].sum(1), rtol=1e-4)


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (LAYER, {"loss": "contrastive"}, "contrastive"),
        (
            f"""g (float[N, 3] x) => (float[N, N] y) {WEIGHT} {{
            z = MatMul(x, w)  t = Transpose(z)  y = MatMul(z, t) }}""",
            {},
            "two axes",
        ),
        (
            f"""g (float[4, 3] x) => (float[4, 2] y) {WEIGHT} {{
            shape = Constant<value_ints=[4, 3]>()  r = Reshape(x, shape)  y = MatMul(r, w) }}""",
            {},
            "fixes the batch size",
        ),
    ],
)
def test_what_the_graph_shows_to_mix_is_refused(source, keywords, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(source, per_example=True, **keywords)


def test_a_branch_that_onnxruntime_can_fold_survives_in_the_scan():
    source = """g (float[N, 3] x) => (float[N, 3] y) <float[1, 3] w = {1, -2, 0.5}, float zero = {0}> {
        total = ReduceMean<keepdims=0>(w)  is_positive = Greater(total, zero)  h = Mul(x, w)
        y = If(is_positive) <then_branch = a () => (float[N, 3] t) { t = Tanh(h) },
                             else_branch = b () => (float[N, 3] e) { s = Sin(h)  e = Mul(s, h) }> }"""
    inputs, options = {"x": X, "y_target": normal(4, 3)}, {"mode": "hvp", "loss": "mse", "wrt": "x"}
    found = Derivatives(compile_model(source, per_example=True, **options))(inputs, tangents={"x": X})
    one = Derivatives(compile_model(source, **options))
    rows = [
        one({name: x[i : i + 1] for name, x in inputs.items()}, tangents={"x": X[i : i + 1]})
        for i in range(4)
    ]
    assert_allclose(found.hvps["x"], [row.hvps["x"][0] for row in rows], atol=1e-5)
