"""The exported model with its loss as the only output, for the peers that differentiate ONNX.

Its input shapes are static, since both peers do better that way.
"""

import onnx
from onnx import helper
from workloads import IGNORED_LABEL, OPSET, Arrays, Case


def feeds(case: Case) -> Arrays:
    inputs, target = case.batch()
    return inputs | {"target": target if case.workload.loss == "mse" else case.workload.flat_labels(target)}


def declare_inputs(graph: onnx.GraphProto, arrays: Arrays) -> None:
    for name, array in arrays.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, array.shape))


def with_loss(case: Case) -> onnx.ModelProto:
    model = onnx.load(case.adapted_model)
    if model.opset_import[0].version < OPSET:
        model = onnx.version_converter.convert_version(model, OPSET)
    graph = model.graph
    output = graph.output.pop().name
    if case.workload.loss == "mse":
        graph.node.extend(
            [
                helper.make_node("Sub", [output, "target"], ["error"]),
                helper.make_node("Mul", ["error", "error"], ["squares"]),
                helper.make_node("ReduceMean", ["squares"], ["loss"], keepdims=0),
            ]
        )
    else:
        if "shift" in case.workload.loss:
            graph.node.append(helper.make_node("Flatten", [output], ["rows"], axis=2))
            output = "rows"
        graph.node.append(
            helper.make_node(
                "SoftmaxCrossEntropyLoss", [output, "target"], ["loss", "log_p"], ignore_index=IGNORED_LABEL
            )
        )
    del graph.input[:], graph.value_info[:]
    declare_inputs(graph, feeds(case))
    graph.output.append(helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    return model
