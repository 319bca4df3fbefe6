import numpy as np
import onnx
import pytest
from support import f32, normal, parse
from weights import assert_export_matches, export, operators, stored, with_weights

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto

X = {"x": normal(4, 2)}
PORTS = "g (float[N, 2] x) => (float[N, 2] y)"
LAYER = f"{PORTS} {{ y = MatMul(x, w) }}"
SCATTERED = f"""{PORTS} <float[2] b = {{0.3, 0.7}}> {{
    w = Constant <value = float[2, 2] {{1, 2, 3, 4}}> ()  h = MatMul(x, w)  k = Add(h, b)
    c = Constant <value = bool {{1}}> ()
    y = If (c) <
        then_branch = a () => (float[N, 2] p) <float[2, 2] v = {{2, 1, 0, 3}}> {{ p = MatMul(k, v) }},
        else_branch = b () => (float[N, 2] q) <float[2, 2] v = {{5, 1, 0, 3}}> {{ q = MatMul(k, v) }}> }}"""


def tied():
    table = normal(5, 3)
    text = "g (int64[2] ids) => (float[2, 5] y) { e = Gather(table, ids)  y = MatMul(e, copy) }"
    return with_weights(text, table=table, copy=table.T.copy())


@pytest.mark.parametrize("keywords", [{}, {"lora": "rank=1"}])
def test_weights_go_back_into_constants_and_branches(keywords):
    source = parse(SCATTERED, opset=13, ir_version=7)
    tuned = assert_export_matches(source, X, **keywords)
    assert (operators(tuned), list(stored(tuned))) == (operators(source), ["b"])
    assert [len(branch.g.initializer) for branch in tuned.graph.node[-1].attribute] == [1, 1]


def test_only_the_values_change():
    source = with_weights(LAYER, opset=9, w=(2, 2))
    source.graph.node[0].name, source.doc_string, source.producer_name = "fc", "About it.", "someone"
    source.metadata_props.add(key="labels", value="cat,dog")
    source.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [2, 2]))
    tuned = export(source, {"w": np.eye(2), "w_exp_avg": f32(np.nan), "step": np.array(3)})
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.eye(2, dtype=np.float32), "w"))
    assert tuned == to_proto(load_model(source).model)


def test_ir_version_3_is_kept():
    source = with_weights(LAYER, opset=8, w=(2, 2))
    source.ir_version = 3
    source.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [2, 2]))
    tuned = export(source, {"w": np.eye(2)})
    assert (tuned.ir_version, tuned.graph.input) == (3, source.graph.input)


@pytest.mark.parametrize("keywords", [{}, {"lora": "target=table"}, {"new_head": 2}])
def test_a_tied_copy_is_stored_again(keywords):
    tuned = assert_export_matches(tied(), {"ids": np.array([1, 3])}, tie="auto", **keywords)
    assert (operators(tuned), len(stored(tuned))) == (["Gather", "MatMul"], 2)


def test_an_untied_weight_stays_split():
    source = with_weights(f"{PORTS} {{ h = MatMul(x, w)  y = MatMul(h, w) }}", w=(2, 2))
    assert len(stored(assert_export_matches(source, X, untie="w"))) == 2


def test_half_precision_adapters_merge_in_single_precision():
    text = "g (float16[N, 2] x) => (float16[N, 2] y) { y = MatMul(x, w) }"
    source = with_weights(text, w=normal(2, 2).astype(np.float16))
    tuned = assert_export_matches(source, {"x": X["x"].astype(np.float16)}, tolerance=5e-3, lora="rank=2")
    assert stored(tuned)["w"].dtype == np.float16


@pytest.mark.parametrize(
    ("state", "lora", "message"),
    [
        ({"other": f32(1)}, None, "matches no weight of the model: it holds 'other'"),
        ({"w": f32(1)}, None, r"'w' has the shape \[1\] in the state, but \[2, 2\]"),
        ({"w": f32([1, np.inf], [0, 0])}, None, "'w' holds NaN or infinity"),
        ({"w": np.full((2, 2), 1e300)}, None, "do not fit float"),
        ({"w": np.full((2, 2), "a")}, None, "takes real numbers"),
        ({"w": normal(2, 2), "w.lora_A": normal(2, 3)}, None, "there is no --lora"),
        ({"w.lora_A": normal(2, 3), "w.lora_B": normal(3, 2)}, "rank=4", "Give the rank in --lora"),
        ({"v.lora_A": normal(2, 8)}, "", "this --lora does not make it"),
        ({"w": normal(2, 2)}, "", "holds no adapter"),
    ],
)
def test_a_state_that_does_not_fit(state, lora, message):
    with pytest.raises(AutodiffError, match=message):
        export(with_weights(LAYER, w=(2, 2)), state, lora=lora)
