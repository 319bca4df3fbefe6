import numpy as np
import onnx
import pytest
from support import LOCAL, compile_model, manifest, names, normal, parse, runner

from onnx_autodiff import AutodiffError, Trainer
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.passes.replicate import split_step
from onnx_autodiff.passes.replicate.counts_model import counting_model

LABELS = np.array([0, -100, -100, -100, 2, 1, 0])
DATA = {"x": normal(7, 4), "y_target": LABELS, "z_target": normal(7, 3, seed=1), "labels": LABELS}
DATA["mask"] = (LABELS >= 0).astype(np.float32)[:, None]
HEADS = "g (float[N, 4] x) => (float[N, 3] y, float[N, 3] z) { y = MatMul(x, w)  z = Tanh(y) }"
CALLS = f"""g (float[N, 4] x) => (float[N, 3] y) {{ y = local.F(x, w) }}
{LOCAL} F (a, b) => (c) {{ p = MatMul(a, b)  c = Sin(p) }}"""
PENALISED = """g (float[N, 4] x) => (float cost) <float[2] lone = {1, 2}> {
    y = MatMul(x, w)  fit = ReduceMean<keepdims=0>(y)  size = ReduceSumSquare<keepdims=0>(lone)
    cost = Add(fit, size) }"""
MASKED = "m = Mul(s, mask)  total = ReduceSum<keepdims=0>(m)  count = ReduceSum<keepdims=0>(mask)"


def own_loss(ending):
    return f"""g (float[N, 4] x, int64[N] labels, float[N, 1] mask) => (float cost)
    <float half = {{0.5}}, float[3] classes = {{1, 2, 5}}> {{ y = MatMul(x, w)  s = Sin(y)  {ending} }}"""


def source(text):
    model = parse(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 3), "w"))
    return model


def split(text, **keywords):
    compiled = compile_source(load_model(source(text)), Options.parse(**keywords, replicated=True))
    for model in compiled.models:
        onnx.checker.check_model(to_proto(model), full_check=True)
    return compiled


def step_of_replicas(gradients, server, shards):
    """What the manual tells an engine to do."""
    listed, run = manifest(gradients), runner(gradients)
    feeds = [{name: x[rows] for name, x in DATA.items()} | dict(server.state) for rows in shards]
    counts = list(map(run, feeds))
    totals = {
        fed: np.array(np.sum([x[count] for x in counts])) for count, fed in listed.get("totals", {}).items()
    }
    results, means = [run(x | totals) for x in feeds], {}
    for name, weight in listed["reduce"].items():
        counted = [x for x in results if not weight or x[weight]]
        values = [x[name] for x in counted]
        means[name] = np.average(values, 0, [x[weight] for x in counted]) if weight else sum(values)
    loss = means.pop(listed["loss"])
    server.step(means | {name: results[0][name] for name in listed.get("equal", ())})
    return loss


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        (HEADS, {"loss": "cross-entropy,of=y"}),
        (HEADS, {"loss": "cross-entropy,of=y,weight=1:2:5", "clip_norm": 0.1, "accumulate": 2}),
        (HEADS, {"loss": "mse,of=z,reduction=sum"}),
        (HEADS, {"loss": ["cross-entropy,of=y", "mse,of=z,scale=3", "l1,of=z,reduction=sum"]}),
        (HEADS, {"loss": ["cross-entropy,of=y"] * 2}),
        (HEADS, {"loss": ["cross-entropy,of=y", "mse,of=z", "l1,of=z,reduction=sum"], "accumulate": 2}),
        (CALLS, {"loss": "cross-entropy"}),
        (own_loss("cost = SoftmaxCrossEntropyLoss<ignore_index=-100>(y, labels, classes)"), {"wrt": "w"}),
        (own_loss('cost = NegativeLogLikelihoodLoss<ignore_index=-100, reduction="sum">(s, labels)'), {}),
        (own_loss("total = ReduceSumSquare<keepdims=0>(s)  cost = Mul(half, total)"), {}),
        (own_loss("cost = ReduceMean<keepdims=0>(s)"), {}),
        (own_loss("c = SoftmaxCrossEntropyLoss<ignore_index=-100>(y, labels)  cost = ReduceMean(c)"), {}),
        (own_loss(f"{MASKED}  some = Max(count, half)  cost = Div(total, some)"), {}),
        (HEADS, {"loss": "cross-entropy,of=y,weight=0:2:5,label_smoothing=0.1"}),
        (own_loss(f"{MASKED}  cost = Div(total, count)"), {}),
    ],
)
def test_unequal_shards_train_like_the_whole_batch(text, keywords):
    keywords |= {"optimizer": "sgd,lr=0.1,momentum=0.9"}
    compiled, single = split(text, **keywords), compile_model(source(text), **keywords)
    gradients, server, alone = (
        to_proto(compiled.model),
        Trainer(to_proto(compiled.update_model)),
        Trainer(single),
    )
    batch = {name: x for name, x in DATA.items() if name in names(single.graph.input)}
    for _ in range(4):
        loss = step_of_replicas(gradients, server, [slice(0, 1), slice(1, 3), slice(3, 7)])
        assert loss == pytest.approx(alone.step(batch)[compiled.manifest.loss], rel=1e-5)
    assert list(server.state) == list(alone.state)
    for name, want in alone.state.items():
        np.testing.assert_allclose(server.state[name], want, rtol=1e-5, atol=1e-5)
    assert not any("mean over examples" in warning for warning in compiled.warnings)


@pytest.mark.parametrize(
    "ending",
    [
        f"{MASKED}  more = Add(count, half)  cost = Div(total, more)",
        f"{MASKED}  usual = ReduceMean<keepdims=0>(mask)  cost = Div(total, usual)",
        "axis = Constant<value_ints = [0]>()  t = ReduceSum(s, axis)  cost = ReduceMean<keepdims=0>(t)",
    ],
)
def test_a_loss_of_an_unknown_form_gets_a_warning(ending):
    assert "mean over examples" in split(own_loss(ending), wrt="w", optimizer="sgd").warnings[0]


def test_an_equal_gradient_of_a_sum_is_still_added_up():
    text = """g (float[2, 4] x) => (float cost) <float[3] b = {1, 2, 3}>
    { y = Gemm(x, w, b)  cost = ReduceSum<keepdims=0>(y) }"""
    assert split(text, optimizer="sgd").manifest.reduce == dict.fromkeys(["cost", "w_grad", "b_grad"])


def test_an_equal_gradient_may_come_out_of_a_call_that_reads_data():
    text = f"""g (float[N, 4] x) => (float cost) <float[2] lone = {{1, 2}}> {{
        fit, size = local.F(x, w, lone)  cost = Add(fit, size) }}
    {LOCAL} F (a, b, c) => (p, q) {{
        y = MatMul(a, b)  p = ReduceMean<keepdims=0>(y)  q = ReduceSumSquare<keepdims=0>(c) }}"""
    compiled = split(text, optimizer="sgd,lr=0.25")
    server = Trainer(to_proto(compiled.update_model))
    step_of_replicas(to_proto(compiled.model), server, [slice(0, 2), slice(2, 7)])
    assert compiled.manifest.equal == ["lone_grad"]
    np.testing.assert_allclose(server.state["lone"], [0.5, 1])


def test_a_gradient_that_no_data_reaches_is_not_reduced():
    compiled = split(PENALISED, optimizer="sgd,lr=0.25")
    assert compiled.manifest.reduce == {"cost": "examples", "w_grad": "examples"}
    assert "mean over examples" in compiled.warnings[0]
    server = Trainer(to_proto(compiled.update_model))
    step_of_replicas(to_proto(compiled.model), server, [slice(0, 2), slice(2, 7)])
    assert compiled.manifest.equal == ["lone_grad"]
    np.testing.assert_allclose(server.state["lone"], [0.5, 1])


@pytest.mark.parametrize(
    "text",
    [
        "p (float[4, 3] w) => (float c) { c = ReduceSumSquare<keepdims=0>(w) }",
        """p (float[N, 3] z, int64[N] y_target) => (float c)
        { c = SoftmaxCrossEntropyLoss<ignore_index=-100>(z, y_target) }""",
        f"p (float[N, 3] z, float[N, 1] mask) => (float c) {{ s = Neg(z)  {MASKED}  c = Div(total, count) }}",
    ],
    ids=["a penalty", "ignored labels", "a mask"],
)
def test_a_loss_file_among_several_losses(tmp_path, text):
    onnx.save(parse(text), tmp_path / "p.onnx")
    keywords = {"loss": ["cross-entropy,of=y", str(tmp_path / "p.onnx")], "optimizer": "sgd,lr=0.1"}
    compiled, alone = split(HEADS, **keywords), Trainer(compile_model(source(HEADS), **keywords))
    server = Trainer(to_proto(compiled.update_model))
    step_of_replicas(to_proto(compiled.model), server, [slice(0, 1), slice(1, 3), slice(3, 7)])
    alone.step({name: DATA[name] for name in ("x", "y_target", "mask") if name in f"x y_target {text}"})
    np.testing.assert_allclose(server.state["w"], alone.state["w"], atol=1e-6)


def test_only_statistics_of_the_data_are_reduced():
    text = """g (float[N, 4] x) => (float[N, 3] y)
    <float[3] gain = {1, 2, 3}, float[3] bias = {0, 0, 1}, float[3] mean = {0, 0, 0},
     float[3] var = {1, 1, 1}, float[3] w_mean = {0, 1, 0}, float[3] w_var = {2, 1, 1}>
    { v = BatchNormalization(w, gain, bias, w_mean, w_var)  p = MatMul(x, v)
      y = BatchNormalization(p, gain, bias, mean, var) }"""
    listed = split(text, loss="cross-entropy", optimizer="sgd", batch_norm="train").manifest
    assert {"mean", "var", "w_mean", "w_var"} <= listed.state.keys()
    assert [name for name, weight in listed.reduce.items() if weight == "examples"] == [
        "mean_local",
        "var_local",
    ]


def test_state_that_could_differ_after_the_update_is_refused(monkeypatch):
    monkeypatch.setattr(split_step, "_with_crossing", lambda manifest, *_: manifest)
    with pytest.raises(AutodiffError, match="'w' could differ between replicas"):
        split(HEADS, loss="mse,of=z", optimizer="sgd")


def test_counting_needs_no_forward_pass():
    compiled = split(HEADS, loss=["cross-entropy,of=y", "mse,of=z"], optimizer="sgd")
    model = to_proto(counting_model(compiled))
    assert "w" not in names(model.graph.input)
    assert sorted(runner(model)(DATA).values()) == [4, 7, 21]


def test_trainer_refuses_the_gradient_model():
    with pytest.raises(AutodiffError, match="give Trainer the update model"):
        Trainer(to_proto(split(HEADS, loss="mse,of=z", optimizer="sgd").model))


def test_a_weight_is_updated_if_any_replica_took_its_branch():
    text = """g (float[N, 4] x) => (float[N, 3] z) <float zero = {0}, float[3] b = {1, 2, 3}> {
        y = MatMul(x, w)  total = ReduceSum<keepdims=0>(x)  up = Greater(total, zero)  z = If(up) <
        then_branch = t () => (float[N, 3] p) { p = Add(y, b) },
        else_branch = e () => (float[N, 3] q) { q = Neg(y) }> }"""
    compiled = split(text, loss="mse", optimizer="adamw,lr=0.1")
    gradients, server = to_proto(compiled.model), Trainer(to_proto(compiled.update_model))
    up, down = (np.flatnonzero(sign * DATA["x"].sum(1) > 0) for sign in (1, -1))
    moved = []
    for shards in [down, up], [down, down[:1]], [up, up]:
        before = server.state["b"]
        step_of_replicas(gradients, server, shards)
        moved.append(bool((server.state["b"] != before).any()))
    assert (moved, server.state["b_missed"]) == ([True, False, True], 1)
