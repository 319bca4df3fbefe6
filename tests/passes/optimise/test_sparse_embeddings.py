import numpy as np
import onnx
import pytest
from support import compile_model, manifest, normal, parse

from onnx_autodiff import Trainer, check

BATCHES = [{"ids": np.array([[3, 3, -1], [7, 3, step]])} for step in range(4)]


def table_model(length):
    model = parse(
        "g (int64[N, 3] ids) => (float y) { e = Gather(table, ids)  y = ReduceSumSquare<keepdims=0>(e) }"
    )
    rows = np.concatenate([normal(8, 4), np.ones((length - 8, 4), np.float32)])
    model.graph.initializer.append(onnx.numpy_helper.from_array(rows, "table"))
    return model


@pytest.mark.parametrize(
    "keywords",
    [
        {"optimizer": "adamw,lr=0.1", "clip_norm": 1},
        {"optimizer": "sgd,lr=0.1,momentum=0.9,weight_decay=0.1"},
        {"optimizer": "adagrad"},
        {"optimizer": "rmsprop,centered", "accumulate": 2},
    ],
)
def test_a_long_table_trains_like_a_short_one(keywords):
    found = []
    for length in 9, 5000:
        model = compile_model(table_model(length), **keywords)
        assert ("sparse" in manifest(model)) == (length > 9)
        trainer = Trainer(model, threads=1)
        for batch in BATCHES:
            trainer.step(batch)
        found.append(trainer.state["table"][[*range(8), -1]])
    np.testing.assert_allclose(*found, rtol=1e-5, atol=1e-6)


def test_the_dense_gradient_is_never_built_and_the_rows_are_checked():
    model = compile_model(table_model(5000), optimizer="adamw")
    assert not any("table_grad" in node.output for node in model.graph.node)
    assert check(model, BATCHES[0]).status == "passed"
    rows = manifest(model)["sparse"]["table_grad"][1]
    index, node = next((i, node) for i, node in enumerate(model.graph.node) if rows in node.output)
    node.output[0] = "honest"
    model.graph.node.insert(index + 1, onnx.helper.make_node("Add", ["honest", "honest"], [rows]))
    assert check(model, BATCHES[0]).status == "failed"
