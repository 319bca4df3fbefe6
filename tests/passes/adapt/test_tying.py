import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import compile_model, gradients, manifest, names, normal, parse, run

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapt.tying import tie_and_untie
from onnx_autodiff.passes.base.compiled import TyingCandidates
from onnx_autodiff.passes.base.results import Origin
from onnx_autodiff.passes.reporting.inspection import inspect_model

TIED = """g (int64[2] ids) => (float[2, 3] y)
<float[3, 2] table = {1, 2, 3, 4, 5, 6}, float[2, 3] val_7 = {1, 3, 5, 2, 4, 6},
 float[3, 2] twin = {1, 2, 3, 4, 5, 6}, float[3] bias = {1, 2, 4}> {
    rows = Gather(table, ids)  more = Gather(twin, ids)  both = Mul(rows, more)
    ["/head/MatMul"] product = MatMul(both, val_7)  y = Add(product, bias) }"""
MERGED = """g (float[2, 3] x) => (float[2, 3] y) <float[3] "b.weight" = {1, 1, 1}> {
    "c.weight" = Identity("b.weight")  size = Shape("b.weight")
    ["/a/Mul"] p = Mul(x, "b.weight")  q = Sin(p)  ["/b/Mul"] r = Mul(q, "b.weight")  s = Sin(r)
    y = Mul(s, "c.weight") }"""
IDS = {"ids": np.array([2, 0])}


def inspected(text, **flags):
    return inspect_model(load_model(parse(text)), Options.parse(**flags))


@pytest.mark.parametrize(
    "tie",
    [
        "auto",
        ["table=head.weight", "table=twin"],
        ["val_7=twin", "table=val_7"],
        ["table=twin", "auto", "twin=table"],
    ],
)
def test_a_tied_weight_gets_the_sum_of_the_gradients(tie):
    seeds = {"y": normal(2, 3)}
    apart = gradients(compile_model(TIED), IDS, seeds)
    tied = gradients(compile_model(TIED, tie=tie), IDS, seeds)
    assert list(tied) == ["table", "bias"]
    assert_allclose(tied["table"], apart["table"] + apart["val_7"].T + apart["twin"], rtol=1e-5)


@pytest.mark.parametrize("text", [TIED, MERGED], ids=["tie", "untie"])
def test_an_old_model_keeps_its_opset_and_its_results(text):
    source = parse(text, opset=9, ir_version=3)
    for x in source.graph.initializer:
        source.graph.input.append(onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    model = load_model(source).model
    done = tie_and_untie(model, ["auto"], ["*"] * (text is MERGED))
    if text is TIED:
        assert done.tied == {"twin": Origin("table"), "val_7": Origin("table", transposed=True)}
    else:
        assert done.untied == {"a.weight": "b.weight", "c.weight": "b.weight"}
    result, feeds = to_proto(model), IDS | {"x": normal(2, 3)}
    onnx.checker.check_model(result, full_check=True)
    assert result.opset_import[0].version == 9
    assert_array_equal(run(result, feeds)["y"], run(source, feeds)["y"])


def test_weights_in_constant_nodes_can_be_tied():
    text = """g (float[1, 2] x) => (float[1, 2] y) {
        a = Constant<value = float[2, 2] {1, 2, 3, 4}>()  b = Constant<value = float[2, 2] {1, 3, 2, 4}>()
        h = MatMul(x, a)  y = MatMul(h, b) }"""
    assert inspected(text).accidents.copies == {"b": Origin("a", transposed=True)}
    assert list(manifest(compile_model(text, tie="a=b"))["gradients"]) == ["a"]


@pytest.mark.parametrize("name", ["b.weight", "c.weight", "*"])
def test_untying_gives_each_layer_its_own_gradient(name):
    x, seed = normal(2, 3), normal(2, 3, seed=1)
    found = gradients(compile_model(MERGED, untie=name), {"x": x}, {"y": seed})
    q = np.sin(x)
    expected = {"a.weight": np.cos(q) * np.cos(x) * x, "b.weight": np.cos(q) * q, "c.weight": np.sin(q)}
    assert found.keys() == expected.keys()
    for weight, slopes in expected.items():
        assert_allclose(found[weight], (seed * slopes).sum(0), rtol=1e-4)


def test_untying_frees_a_scale_from_the_running_variance():
    text = """g (float[2, 2] x) => (float[2, 2] y)
        <float[2] "bn.weight" = {1, 1}, float[2] "bn.bias" = {0, 0}>
        { ["/bn/BatchNormalization"]
          y = BatchNormalization(x, "bn.weight", "bn.bias", "bn.bias", "bn.weight") }"""
    trained = {weight.name: weight.trained for weight in inspected(text, untie="bn.*").weights}
    assert trained == {"bn.weight": True, "bn.bias": True, "bn.running_var": False, "bn.running_mean": False}


def test_an_external_weight_can_be_split(tmp_path):
    source = parse("g (float[1, 20] x) => (float[1, 20] y) { h = MatMul(x, w)  y = MatMul(h, w) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(20, 20), "w"))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True)
    initializers = compile_model(tmp_path / "m.onnx", untie="w").graph.initializer
    assert names(initializers)[:2] == ["w", "w_1"]
    assert_array_equal(onnx.numpy_helper.to_array(initializers[1]), normal(20, 20))


def test_accidents_are_reported_until_they_are_mended():
    assert inspected(TIED).accidents.copies.keys() == {"val_7", "twin"}
    assert inspected(MERGED).accidents.shared == {"b.weight": 3}
    assert inspected(TIED, tie="auto").accidents == TyingCandidates()
    assert inspected(TIED, wrt="bias").accidents == TyingCandidates()
    assert inspected(MERGED, untie="*").accidents == TyingCandidates()


def test_an_embedding_that_is_still_tied_is_split_by_its_exact_name_alone():
    text = """g (int64[2] ids) => (float[2, 2] y) <float[2, 2] table = {1, 2, 3, 4}, float[2] b = {0, 0}>
        { rows = Gather(table, ids)  h = Add(rows, b)  y = Gemm<transB=1>(h, table, b) }"""
    assert inspected(text).accidents.shared == {"b": 2}
    assert inspected(text, untie="*").sharing.untied == {"b_1": "b"}
    assert inspected(text, untie="table").sharing.untied == {"table_1": "table"}


def test_the_parts_of_a_packed_weight_are_one_layer():
    text = """g (float[1] x) => (float[1] y)
        <float[2] w = {1, 2}, int64[1] i = {0}, int64[1] j = {1}, int64[1] k = {2}>
        { a = Slice(w, i, j)  b = Slice(w, j, k)  h = Mul(x, a)  y = Add(h, b) }"""
    assert inspected(text).accidents == TyingCandidates()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tie": "table=bias"}, "their values differ"),
        ({"tie": "table"}, "takes ORIGINAL=COPY or auto"),
        ({"tie": "table=table"}, "two different weights"),
        ({"tie": "t*=val_7"}, "two different weights"),
        ({"tie": "tabel=val_7"}, "Did you mean 'table'"),
        ({"untie": "bias"}, "no weight that serves several layers"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(TIED, **flags)
