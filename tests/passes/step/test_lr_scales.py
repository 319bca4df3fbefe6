import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, manifest, normal, run
from weights import stored, with_weights

from onnx_autodiff import AutodiffError, Trainer
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.passes.replicate.split_step import rejoin
from onnx_autodiff.training.optimizers.catalogue import OPTIMIZERS

SOURCE = with_weights(
    """g (float[N, 4] x) => (float[N, 3] y)
    { ["/fc/MatMul"] h = MatMul(x, val_1)  t = Tanh(h)  y = Gemm(t, w, b) }""",
    val_1=(4, 5),
    w=(5, 3),
    b=(3,),
)
BATCH = {"x": normal(6, 4), "y_target": normal(6, 3)}


def compiled(**keywords):
    return compile_source(load_model(SOURCE), Options.parse(**{"loss": "mse", "optimizer": "sgd"} | keywords))


def after_a_step(model, rate):
    trainer = Trainer(model, threads=1)
    trainer.step(BATCH | {"learning_rate": np.float32(rate)})
    return trainer.state


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scaled_weight_moves_as_it_would_at_that_rate(name):
    keywords = {"loss": "mse", "optimizer": f"{name},weight_decay=0.5"}
    plain, scaled = compile_model(SOURCE, **keywords), compile_model(SOURCE, lr_scale="w=4", **keywords)
    state = after_a_step(scaled, 0.1)
    assert_allclose(state["w"], after_a_step(plain, 0.4)["w"], atol=1e-6)
    assert_allclose(state["b"], after_a_step(plain, 0.1)["b"], atol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "scales"),
    [
        ({"lr_scale": ["*=0.5", "fc.*=0", "b=1"]}, {"val_1": 0, "w": 0.5}),
        ({"lr_scale": {"b": 3, "*": 2}}, {"val_1": 2, "w": 2, "b": 2}),
        ({"new_head": 3, "head_lr_scale": 10.0, "lr_scale": "b=2"}, {"w": 10, "b": 2}),
        ({"head_lr_scale": 10.0}, None),
    ],
)
def test_the_last_match_wins(keywords, scales):
    assert compiled(**keywords).manifest.update.get("lr_scales") == scales


def test_the_update_model_and_the_closing_one_scale_too():
    start, gradient = stored(SOURCE)["w"], run(compile_model(SOURCE, loss="mse"), BATCH)["w_grad"]
    wanted, rate = start - 0.4 * gradient, {"learning_rate": np.array(0.1, np.float32)}
    split = compiled(lr_scale="w=4", replicated=True)
    step = to_proto(rejoin(split.model, split.update_model))
    assert_allclose(run(step, BATCH | rate)[manifest(step)["state"]["w"]], wanted, atol=1e-5)
    windowed = compiled(lr_scale="w=4", accumulate=3)
    state = dict(after_a_step(to_proto(windowed.model), 0.1))
    closed = run(to_proto(windowed.closing.model), state | rate)
    assert_allclose(dict(zip(windowed.closing.updated, closed.values(), strict=True))["w"], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lr_scale": "fc.wieght=2"}, "Did you mean 'fc.weight'"),
        ({"lr_scale": "w=2", "freeze": "w"}, "Only the weights that are trained"),
        ({"lr_scale": "w=2", "optimizer": None}, "needs an --optimizer"),
        *(({"lr_scale": text}, "takes GLOB=F") for text in ("w", "=2", "w=-1", "w=nan", "w=inf", "w=fast")),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(AutodiffError, match=message):
        compiled(**keywords)
