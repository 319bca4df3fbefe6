import numpy as np
import onnx
import pytest
from support import compile_model, normal, parse, run


def scalar_products(model):
    """The ranks of the single numbers that the update multiplies the kernel's tensors by."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in values}
    products = [
        node for node in graph.node if node.op_type == "Mul" and shapes[node.output[0]][:2] == [32, 32]
    ]
    return {len(shapes[x]) for node in products for x in node.input if np.prod(shapes[x]) == 1}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_update_keeps_its_values_with_scalars_of_full_rank(accumulate):
    source = parse("g (float[1,32,2,2] x) => (float y) { c = Conv(x, w) y = ReduceL2<keepdims=0>(c) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(32, 32, 1, 1), "w"))
    tuned, plain = (
        compile_model(source, optimizer="sgd,weight_decay=0.1", accumulate=accumulate, tune=tune)
        for tune in ("cpu", "gpu")
    )
    if accumulate == 1:
        assert scalar_products(tuned) == {4}
        assert scalar_products(plain) == {0}
    feeds = {"x": normal(1, 32, 2, 2), "w_accumulated": normal(32, 32, 1, 1), "accumulated": np.array(1)}
    got, want = run(tuned, feeds), run(plain, feeds)
    assert not np.array_equal(want["w_next"], normal(32, 32, 1, 1))
    np.testing.assert_array_equal(got["w_next"], want["w_next"])
