import numpy as np
import onnx_ir as ir

from onnx_autodiff.runtime.check.inputs.synthetic import recipes, synthesise


def attempts(inputs, body="y = Constant<value_int=0>()"):
    text = f'<ir_version: 10, opset_import: ["": 18]> g ({inputs}) => (y) {{ {body} }}'
    ports = list(ir.from_onnx_text(text).graph.inputs)
    return [synthesise(ports, recipe) for recipe in recipes(ports)]


def test_one_name_is_one_size_and_two_names_are_two():
    feeds = attempts("float[N, K] a, float[K, N] b")[0]
    assert feeds["a"].shape == feeds["b"].T.shape
    assert len(set(feeds["a"].shape)) == 2


def test_token_ids_stay_inside_their_table():
    body = "table = Constant<value_floats=[1.0, 2.0]>()  flat = Flatten(ids)  y = Gather(table, flat)"
    assert set(attempts("int32[B, S] ids", body)[0]["ids"].flat) == {0, 1}


def test_masks_lengths_offsets_and_positions_make_sense():
    feeds = attempts("int64[3, 4] mask, int64[3] lengths, int64[3] offsets, int64[1, 4] position_ids")[0]
    assert feeds["mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0]]
    assert feeds["lengths"].tolist() == [4, 3, 2]
    assert feeds["offsets"].tolist() == [0, 1, 2]
    assert feeds["position_ids"].tolist() == [[0, 1, 2, 3]]


def test_images_start_small_and_grow_to_the_usual_size():
    shapes = [feeds["image"].shape for feeds in attempts("float[N, C, H, W] image")]
    assert shapes[0] == (2, 3, 32, 32)
    assert (1, 3, 224, 224) in shapes


def test_the_same_inputs_come_every_time():
    np.testing.assert_array_equal(attempts("float[N] x")[0]["x"], attempts("float[N] x")[0]["x"])
