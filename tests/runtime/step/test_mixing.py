import onnx
import pytest
from support import normal, parse
from weights import with_weights

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.runtime.data.matching import match_data
from onnx_autodiff.runtime.engine.providers import Provider
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.mixing import mixing_warnings
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.runtime.train.launch import Launcher

CENTRED = "mean = ReduceMean(h, zero)  y = Sub(h, mean)"
CONTRASTIVE = """c (float[N, 3] y, float[N, 3] y_target) => (float cost) {
    t = Transpose(y_target)  scores = MatMul(y, t)  p = LogSoftmax(scores)  eye = EyeLike(p)
    own = Mul(p, eye)  m = ReduceMean<keepdims=0>(own)  cost = Neg(m) }"""


class FirstOfTwo(Ranks):
    size = 2


def warnings_of(body, batch="N", dtype="float32", examples=64, **keywords):
    kind = dtype.removesuffix("32")
    source = with_weights(
        f"g ({kind}[{batch}, 4] x) => ({kind}[{batch}, 3] y) {{ p = MatMul(x, w)  h = Tanh(p)  {body} }}",
        w=normal(4, 3).astype(dtype),
        zero=[0],
    )
    compiled = compile_source(
        load_model(source), Options.parse(**{"loss": "mse"} | keywords, optimizer="sgd", replicated=True)
    )
    layout = BatchLayout(fixed_batch=None if batch == "N" else batch)
    data = match_data("data", {"x": normal(examples, 4), "y_target": normal(examples, 3)}, compiled, layout)
    stepper = Launcher(1, Provider(), FirstOfTwo()).stepper(
        compiled, data, Plan(examples, examples, 1), print
    )
    return mixing_warnings(compiled, stepper)


@pytest.mark.parametrize(
    ("body", "keywords", "named"),
    [
        (CENTRED, {}, "at 'mean'"),
        (CENTRED, {"examples": 2}, "at 'mean'"),
        (CENTRED, {"batch": 4}, "(mse)"),
        (CENTRED, {"dtype": "float16"}, "at 'mean'"),
        ("y = Softmax<axis=0>(h)", {}, "(mse)"),
        ("t = Transpose(h)  pairs = MatMul(h, t)  y = MatMul(pairs, h)", {"accumulate": 2}, "at 'pairs'"),
    ],
)
def test_a_model_that_mixes_examples_is_named(body, keywords, named):
    (warning,) = warnings_of(body, **keywords)
    assert named in warning


def test_a_contrastive_loss_is_named(tmp_path):
    onnx.save(parse(CONTRASTIVE), tmp_path / "pairs.onnx")
    (warning,) = warnings_of("y = Neg(h)", loss=str(tmp_path / "pairs.onnx"))
    assert "pairs.onnx" in warning
    assert "scores" in warning


@pytest.mark.parametrize(
    ("body", "keywords"),
    [
        ("y = Softmax(h)", {"loss": ["mse", "l1,reduction=sum"], "accumulate": 2}),
        ("y = Dropout(h)", {"dropout": "on"}),
        ("y = Neg(h)", {"dtype": "float16", "batch": 4}),
    ],
)
def test_ordinary_models_get_no_warning(body, keywords):
    assert warnings_of(body, **keywords) == []
