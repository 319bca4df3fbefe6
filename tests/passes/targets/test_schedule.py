import numpy as np
import onnx
import pytest
from support import compile_model, count, gradients, manifest, nodes, normal, parse, runner

from onnx_autodiff import Trainer


def deep(layers, width):
    body = "  ".join(f"p{i} = MatMul(h{i}, w{i})  h{i + 1} = Sin(p{i})" for i in range(layers))
    model = parse(f"g (float[N, {width}] h0) => (float y) {{ {body}  y = ReduceSum<keepdims=0>(h{layers}) }}")
    weights = [normal(width, width, seed=i) / width**0.5 for i in range(layers)]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(weights))
    return model


def ancestors(model, name):
    producers = {output: node for node in model.graph.node for output in node.output}
    found, pending = set(), [name]
    while pending:
        node = producers.get(pending.pop())
        if node is not None and node.name not in found:
            found.add(node.name)
            pending.extend(node.input)
    return found


@pytest.mark.parametrize("optimizer", ["sgd,lr=0.01", "adamw,lr=0.01,amsgrad", "lamb,lr=0.01"])
def test_an_update_in_place_waits_for_every_reader_and_changes_no_value(optimizer):
    model = compile_model(deep(3, 64), optimizer=optimizer)
    listed, batch = manifest(model), {"h0": normal(5, 64)}
    assert {"w0", "w1", "w2"} <= set(listed["in_place"])
    for name in listed["in_place"]:
        readers = {node.name for node in model.graph.node if name in node.input}
        assert readers <= ancestors(model, listed["state"][name])
    trainer, run = Trainer(model, threads=1), runner(model)
    state = dict(trainer.state)
    for _ in range(3):
        trainer.step(batch)
        results = run(state | batch)
        state = {name: results[output] for name, output in listed["state"].items()}
    for name, want in state.items():
        np.testing.assert_array_equal(trainer.state[name], want)


def test_results_are_listed_so_that_the_last_layer_finishes_first():
    last = compile_model(deep(3, 4)).graph.node[-4:]
    assert [node.output[0] for node in last] == ["w0_grad", "w1_grad", "w2_grad", "y"]


def test_the_last_layer_is_updated_first_also_in_place():
    model = compile_model(deep(3, 64), optimizer="sgd")
    updates = [node.output[0] for node in model.graph.node if node.op_type == "Sub"]
    assert updates == ["w0_next", "w1_next", "w2_next"]


def test_optimised_products_keep_the_values():
    source, feeds = deep(2, 320), {"h0": normal(3, 320)}
    optimised, plain = (compile_model(source, tune=target) for target in ("cpu", "gpu"))
    assert (count(optimised, "Transpose"), count(plain, "Transpose")) == (2, 0)
    for name, want in gradients(plain, feeds, {}).items():
        np.testing.assert_allclose(gradients(optimised, feeds, {})[name], want, rtol=1e-4, atol=1e-5)


def test_a_number_is_folded_into_the_product_before_it():
    text = """g (float[N, 2, 2] x) => (float[N, 2, 2] y) <float[2, 2] w = {1, 2, 3, 4}>
        { h = Gelu(x)  y = MatMul(h, w) }"""
    model = compile_model(parse(text, 20), wrt="x")
    (gemm,) = (node for node in nodes(model) if node.op_type == "Gemm")
    assert {attribute.name: attribute.f for attribute in gemm.attribute}["alpha"] == 0.5
    found = gradients(model, {"x": np.zeros((1, 2, 2), np.float32)}, {"y": np.ones((1, 2, 2), np.float32)})
    np.testing.assert_allclose(found["x"], [[[1.5, 3.5]] * 2])


@pytest.mark.parametrize("fraction", [0, 0.25, 0.5])
def test_a_budget_keeps_no_more_than_its_fraction_and_the_gradients(fraction):
    source, feeds = deep(8, 4), {"h0": normal(3, 4)}
    model = compile_model(source, memory_budget=fraction)
    forward = {output for node in source.graph.node for output in node.output} - {"y"}
    backward = (node for node in model.graph.node if not forward.union(["y"]).issuperset(node.output))
    kept = {name for node in backward if node.op_type != "Shape" for name in node.input if name in forward}
    assert len(kept) <= fraction * 15
    for name, want in gradients(compile_model(source), feeds, {}).items():
        np.testing.assert_allclose(gradients(model, feeds, {})[name], want, rtol=1e-5)


def test_recomputation_survives_onnxruntimes_optimiser(tmp_path):
    from onnx_autodiff.runtime.engine.ort import onnxruntime

    model, options = compile_model(deep(8, 4), memory_budget=0.25), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert count(onnx.load(options.optimized_model_filepath), "Sin") == count(model, "Sin") > 8
