import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.graph import graphs

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'
WEIGHT = "<float[2] w = {2, 3}>"


def parse(body, declarations="", functions="", opset=18):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": {opset}, "local": 1]>
        g (float[2] x, bool c) => (float[2] y) {declarations} {{ {body} }} {functions}""")


def branch(body, result="r"):
    return f"""y = If(c) <then_branch = yes () => (float[2] {result}) {{ {body} }},
        else_branch = no () => (float[2] s) {{ s = Neg(x) }}>"""


def loaded(proto):
    """The loaded model, which onnx's own checker must accept."""
    model = load_model(proto).model
    onnx.checker.check_model(to_proto(model), full_check=True)
    return model


def test_the_argument_is_never_changed():
    proto = parse("y = Mul(x, w)", WEIGHT)
    before = proto.SerializeToString()
    model = loaded(proto)
    model.graph.initializers["w"].name = "renamed"
    to_proto(model)
    assert proto.SerializeToString() == before


def test_nodes_are_sorted_in_subgraphs_and_functions_too():
    function = f"{LOCAL} F (a) => (c) {{ c = Sin(b)  b = Cos(a) }}"
    model = loaded(parse(branch("r = Exp(t)  t = Abs(late)") + " late = local.F(x)", functions=function))
    assert [node.op_type for node in graphs.all_nodes(model)] == [
        "F",
        "If",
        "Abs",
        "Exp",
        "Neg",
        "Cos",
        "Sin",
    ]
    assert [function.graph.name for function in model.functions.values()] == ["local::F"]


def test_nodes_get_unique_names_and_keep_their_own():
    proto = parse("a = Neg(x)  [Neg_0] b = Neg(a)  [same] d = Neg(b)  [same] y = Neg(d)")
    assert [node.name for node in loaded(proto).graph] == ["Neg_0_1", "Neg_0", "same", "same_1"]


def test_the_default_domain_has_one_spelling():
    proto = parse("y = ai.onnx.Neg(x)")
    proto.opset_import[0].domain = "ai.onnx"
    assert loaded(proto).opset_imports[""] == 18


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_tensors_become_dense(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 2])
    proto = parse("a = MatMul(x, w)  y = MatMul(a, k)")
    proto.graph.sparse_initializer.append(sparse)
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    graph = loaded(proto).graph
    for tensor in graph.initializers["w"].const_value, graph[0].attributes["value"].value:
        assert tensor.numpy().tolist() == [[0, 5], [7, 0]]
    proto.graph.sparse_initializer[0].dims[0] = 2**40
    with pytest.raises(AutodiffError, match=r"'w'.*limit"):
        load_model(proto)


@pytest.mark.parametrize(
    ("ir_version", "inputs", "shape"), [(3, ["x", "c"], "[2]"), (4, ["x", "c", "w"], "[N]")]
)
def test_weights_are_inputs_only_from_ir_4(ir_version, inputs, shape):
    proto = parse("y = Mul(x, w)", WEIGHT)
    proto.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, ["N"]))
    proto.ir_version = ir_version
    graph = loaded(proto).graph
    assert [value.name for value in graph.inputs] == inputs
    assert str(graph.initializers["w"].shape) == shape


def test_stale_and_negative_shapes_are_corrected():
    proto = parse("y = Mul(x, w)", WEIGHT)
    proto.graph.value_info.append(helper.make_tensor_value_info("w", onnx.TensorProto.INT64, [7, 7]))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    graph = loaded(proto).graph
    assert graph.inputs[0].shape.is_unknown_dim(0)
    assert (graph.initializers["w"].shape, graph.initializers["w"].dtype.name) == ([2], "FLOAT")


def test_a_subgraph_that_returns_an_outer_value_reads_it():
    graph = loaded(parse(branch("", result="x"))).graph
    assert graphs.captures(graphs.subgraphs(graph[0])[0]) == [graph.inputs[0]]


def test_no_inner_name_hides_an_outer_one():
    body = """y = Loop("", c, x) <body = b (int64 i, bool c, float[2] x) => (bool k, float[2] y)
        { k = Not(c)  y = Neg(x) }>"""
    outer, inner = graphs.all_graphs(loaded(parse(body)))
    assert [value.name for value in graphs.defined(outer)] == ["x", "c", "y"]
    assert [value.name for value in graphs.defined(inner)] == ["i", "c_1", "x_1", "k", "y_1"]


def test_device_configurations_survive_a_low_ir_version():
    proto = parse("y = Neg(x)")
    proto.configuration.add(name="pair", num_devices=2)
    proto.graph.node[0].device_configurations.add(configuration_id="pair", pipeline_stage=1)
    assert to_proto(loaded(proto)).graph.node[0].device_configurations[0].pipeline_stage == 1


def test_unknown_operators_and_omitted_outputs_are_kept():
    node = load_model(parse('a, "", y = other.Mystery<any=1>(x)')).model.graph[0]
    assert [output.name for output in node.outputs] == ["a", "", "y"]


def chain(length, body):
    functions = [f"{LOCAL} F{i} (a) => (c) {{ {body.format(f'local.F{i + 1}')} }}" for i in range(length)]
    return parse(
        "y = local.F0(x)", functions=f"{' '.join(functions)} {LOCAL} F{length} (a) => (c) {{ c = Sin(a) }}"
    )


RECURSIVE = f"{LOCAL} F (a) => (b) {{ b = local.G(a) }} {LOCAL} G (a) => (b) {{ b = local.F(a) }}"
MALFORMED = {
    "'g' has a cycle.*Add_0.*Exp_1": parse("a = Add(x, y)  y = Exp(a)"),
    "'g' has a cycle.*If_0": parse(branch("r = Neg(y)")),
    "'ghost' is undefined.*Neg_0.*'yes'": parse(branch("r = Neg(ghost)")),
    "output 'y' of graph 'g' is undefined": parse("a = Neg(x)"),
    "'y' is assigned twice.*Exp_1.*'g'.*Neg_0": parse("y = Neg(x)  y = Exp(x)"),
    "'w' is assigned twice.*initializer": parse("w = Neg(w)  y = Exp(w)", WEIGHT),
    "'x' is assigned twice.*'yes'.*outer": parse(branch("x = Neg(w)  r = Exp(x)"), WEIGHT),
    "lists 'w' twice": parse("y = Neg(w)", "<float[1] w = {1}, float[1] w = {2}>"),
    "recursive.*local::F -> local::G -> local::F": parse("y = local.F(x)", functions=RECURSIVE),
    "Add_0.*1 inputs, and takes 2": parse("y = Add(x)"),
    "Neg_0.*2 outputs, and takes 1": parse("y, z = Neg(x)"),
    "F_0.*2 inputs": parse("y = local.F(x, x)", functions=f"{LOCAL} F (a) => (b) {{ b = Neg(a) }}"),
    "omits its required input 'A'": parse('y = Add("", x)'),
    "'axes', which is unknown at opset 18": parse("y = ReduceSum<axes=[0]>(x)"),
    "'axis' with another type than INT": parse('y = Softmax<axis="last">(x)'),
    "lacks its required attribute 'to'": parse("y = Cast(x)"),
    "'@k', but is not in a function": parse("y = Elu<alpha: float = @k>(x)"),
    "opset 6": parse("y = Neg(x)", opset=6),
    "opset 29": parse("y = Neg(x)", opset=29),
    "'w' is damaged": parse("y = Neg(w)", "<float[3] w = {1, 2}>"),
    "expanded, beyond the limit": chain(40, "b = {0}(a)  c = {0}(b)"),
    "function calls nest beyond the limit": chain(2000, "c = {0}(a)"),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_model_is_refused_with_its_cause(cause):
    with pytest.raises(AutodiffError, match=cause):
        load_model(MALFORMED[cause])


def test_a_model_newer_than_the_installed_onnx_says_what_to_upgrade(monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 20)
    load_model(parse("y = Neg(x)", opset=20))
    function = '<domain: "local", opset_import: ["": 21]> F (a) => (b) { b = Neg(a) }'
    for proto in parse("y = Neg(x)", opset=21), parse("y = local.F(x)", functions=function):
        with pytest.raises(AutodiffError, match=r"opset 21, and onnx .* up to 20.*--upgrade onnx'"):
            load_model(proto)
    monkeypatch.setattr(onnx, "IR_VERSION", 7)
    with pytest.raises(AutodiffError, match=r"IR version 8, and onnx .* up to 7.*--upgrade onnx'"):
        load_model(parse("y = Neg(x)"))


def test_update_bindings_are_refused():
    proto = parse("y = Mul(x, w)", WEIGHT)
    training = proto.training_info.add()
    training.algorithm.name = "step"
    training.update_binding.add(key="w", value="w_new")
    with pytest.raises(AutodiffError, match="'step' overwrites 'w'"):
        load_model(proto)


def nested_ifs(depth):
    proto = parse("")
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for name in "else_branch", "then_branch":
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.output.add(name="x" if name == "else_branch" else f"r{level}")
    graph.output[0].name = "x"
    return proto


@pytest.mark.parametrize("depth", [limits.MAX_SUBGRAPH_DEPTH + 1, 200])
def test_subgraphs_may_nest_up_to_the_limit(tmp_path, depth):
    load_model(nested_ifs(limits.MAX_SUBGRAPH_DEPTH))
    (tmp_path / "deep.onnx").write_bytes(nested_ifs(depth).SerializeToString())
    for source in nested_ifs(depth), tmp_path / "deep.onnx":
        with pytest.raises(AutodiffError, match=r"nest.* beyond the limit"):
            load_model(source)


def test_text_that_nests_too_deep_is_refused(tmp_path):
    body = "r0 = Neg(x)"
    for level in range(40):
        body = branch(body, f"r{level}").replace("y =", f"r{level + 1} =", 1)
    (tmp_path / "deep.txt").write_text(f'<opset_import: ["": 18]> g () => (float[2] r40) {{ {body} }}')
    with pytest.raises(AutodiffError, match=r"nest.* beyond the limit"):
        load_model(tmp_path / "deep.txt")


def test_a_damaged_file_gives_a_model_or_a_refusal(tmp_path):
    function = f"{LOCAL} F <k: float = 2.0> (a) => (b) {{ b = LeakyRelu<alpha: float = @k>(a) }}"
    content = parse(branch("t = local.F(w)  r = Softmax<axis=0>(t)"), WEIGHT, function).SerializeToString()
    generator, survivors = random.Random(0), 0
    for _ in range(500):
        mutant = bytearray(content)
        mutant[generator.randrange(len(mutant))] = generator.randrange(256)
        (tmp_path / "m.onnx").write_bytes(mutant)
        with contextlib.suppress(AutodiffError):
            to_proto(load_model(tmp_path / "m.onnx").model)
            survivors += 1
    assert 0 < survivors < 500
