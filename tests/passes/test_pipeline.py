from collections import Counter

import numpy as np
import pytest
from support import LOCAL, assert_gradients_match, count, normal, parse

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.graph.graphs import all_graphs, defined, operands
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes import stages
from onnx_autodiff.passes.pipeline import compile_source, stage_count
from onnx_autodiff.passes.reporting.inspection import inspect_model
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.targets.target import NO_RUNTIME, STOCK_RUNTIMES

MODEL = f"""g (float[N, 2] x, bool c) => (float[N, 2] y) <float[2, 2] w = {{1, -2, 0.5, 1}}> {{
        p = MatMul(x, w)  a = local.Squash(p)
        y = If(c) <then_branch = t () => (float[N, 2] u) {{ u = Mul(a, a) }},
                   else_branch = e () => (float[N, 2] v) {{ v = Neg(a) }}> }}
    {LOCAL} Squash (p) => (q) {{ q = Tanh(p) }}"""


@pytest.mark.parametrize(
    "flags", [{}, {"loss": "mse", "optimizer": "adam", "accumulate": 2, "lora": "rank=1"}]
)
def test_every_stage_leaves_nodes_in_order_and_names_unique(flags):
    source, numbers = load_model(parse(MODEL)), []

    def verify(stage):
        numbers.append(stage.number)
        for graph in all_graphs(source.model):
            assert max(Counter(x.name for x in defined(graph)).values()) == 1, stage.name
            later = {x for node in graph for x in node.outputs}
            for node in graph:
                assert later.isdisjoint(operands(node)), (stage.name, node.name)
                later -= set(node.outputs)

    compile_source(source, Options.parse(**flags), Runner(source, verify))
    assert numbers == list(range(1, stage_count(Options()) + 1))


def test_an_intermediate_model_gets_no_workaround():
    plain, stock = (
        to_proto(compile_source(load_model(parse(MODEL)), Options(wrt=("x",)), target=target).model)
        for target in (NO_RUNTIME, STOCK_RUNTIMES)
    )
    for workaround in "CastLike", "Expand":
        assert count(plain, workaround) == 0 < count(stock, workaround)
    assert_gradients_match(parse(MODEL), plain, {"x": normal(3, 2), "c": np.array(True)})


def test_inspect_names_a_malformed_node_as_a_compile_does(monkeypatch):
    monkeypatch.setattr(stages, "lower", lambda *_: [][0])
    text = "g (float[2] x, float[3] w) => (float[2] y) { [odd] y = Add(x, w) }"
    with pytest.raises(AutodiffError, match=r"'odd'.* is malformed") as failure:
        compile_source(load_model(parse(text)), Options())
    (obstacle,) = inspect_model(load_model(parse(text)), Options()).obstacles
    assert obstacle.reason == str(failure.value)
