import onnx


def test_each_tensor_gets_a_verdict(autodiff):
    autodiff("model.onnx", "-o", "t.onnx", "--no-check")
    done = autodiff("check", "t.onnx")
    assert done.status == 0
    assert [line.split()[:2] for line in done.out.splitlines()[1:3]] == [["w", "passed"], ["b", "passed"]]


def test_a_wrong_gradient_is_named_with_status_3(autodiff):
    autodiff("model.onnx", "-o", "t.onnx", "--no-check")
    model = onnx.load("t.onnx")
    next(node for node in model.graph.node if "b_grad" in node.output).output[0] = "honest"
    model.graph.node.append(onnx.helper.make_node("Neg", ["honest"], ["b_grad"]))
    onnx.save(model, "t.onnx")
    done = autodiff("check", "t.onnx", "--json")
    verdicts = {name: result["verdict"] for name, result in done.json["check"]["tensors"].items()}
    assert (done.status, verdicts) == (3, {"w": "passed", "b": "failed"})
