import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.graph import graphs
from onnx_autodiff.passes.normalise.upgrade import upgrade
from onnx_autodiff.passes.normalise.upgrade_operators import ADAPTERS, TYPED_ADAPTERS

X = np.random.default_rng(0).normal(size=(2, 4, 5, 6)).astype(np.float32)
STATISTICS = """float[4] s = {1, 2, 3, 4}, float[4] b = {0, 1, 0, 2},
    float[4] m = {2, 0, 1, 1}, float[4] v = {4, 3, 2, 1}"""
ROIS = "float[2, 4] r = {0, 1, 4, 3, 0.5, 0.5, 0.8, 2}, int64[2] i = {0, 1}"
SUM = "body = b (float[6] s, float[6] e) => (float[6] t, float[6] o) { t = Add(s, e)  o = Mul(t, e) }"
REDUCTIONS = [name for name in ADAPTERS if name.startswith("Reduce")]


def scales(*numbers):
    return f"float[4] s = {{{', '.join(map(str, numbers))}}}"


def parse(opset, text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]> {text}')


def model_of(opset, body, constants=""):
    """A model from `x` to every tensor whose name starts with y."""
    model = parse(opset, f"g (float[A, B, C, D] x) => () <{constants}> {{ {body} }}")
    results = [name for node in model.graph.node for name in node.output if name.startswith("y")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    return model


def upgraded(proto):
    model = load_model(proto).model
    upgrade(model)
    return to_proto(model)


def run(proto, x):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(proto.SerializeToString(), options).run(None, {"x": x})


def assert_same_values(old, x=X):
    new = upgraded(old)
    assert {opset.domain: opset.version for opset in new.opset_import}[""] == 18
    for found, expected in zip(run(new, x), run(old, x), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    return new


def operators(proto):
    return [node.op_type for node in proto.graph.node]


CASES = [
    *((11, f"a = Abs(x)  y = {op}<axes=[1, -1], keepdims=0>(a)  y2 = {op}(a)") for op in REDUCTIONS),
    (17, "y = ReduceMean<axes=[2]>(x)  y2 = ReduceSum(x, a)", "int64[1] a = {1}"),
    (7, "y = ReduceSum<axes: ints = []>(x)"),
    (11, "y = Unsqueeze<axes=[0, -1]>(x)  y2 = Squeeze<axes=[0]>(y)  y3 = Squeeze(y)"),
    (9, "y = Slice<starts=[1, -4], ends=[9, -1], axes=[3, 2]>(x)  y2 = Slice<starts=[1], ends=[2]>(x)"),
    (9, "y, y2 = TopK<k=2, axis=1>(x)"),
    (7, "y, y2 = Split<axis=1, split=[1, 3]>(x)  y3, y4, y5 = Split<axis=3>(x)"),
    (13, "y, y2 = Split<axis=1>(x, s)  y3, y4 = Split(x)", "int64[2] s = {3, 1}"),
    (10, "y = Clip<min=-0.5, max=0.25>(x)  y2 = Clip<max=0.1>(x)  y3 = Clip<min=0.0>(x)  y4 = Clip(x)"),
    (10, "y = Pad<pads=[0, 0, 1, -1, 0, 0, 2, 1], value=1.5>(x)"),
    (10, "d = Cast<to=11>(x)  y = Pad<pads=[0, 0, 1, 0, 0, 0, 2, 1], value=0.1>(d)"),
    (7, 'y = Pad<pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect">(x)'),
    (9, "u, i = TopK<k=2, axis=3>(x)  n = Neg(u)  y = Scatter<axis=3>(x, i, n)"),
    *((opset, "y, y2 = Dropout<ratio=0.3>(x)  y3, unread = Dropout(x)") for opset in (7, 10)),
    *(
        (11, f"y = {op}(x)  y2 = {op}<axis=0>(x)  y3 = {op}<axis=-2>(x)  y4 = {op}<axis=3>(y)")
        for op in ("Softmax", "LogSoftmax", "Hardmax")
    ),
    *((7, f'y = Upsample<mode="{m}", scales=[1.0, 1.0, 1.7, 3.0]>(x)') for m in ("nearest", "linear")),
    *((9, f'y = Upsample<mode="{m}">(x, s)', scales(1, 1, 2, 2.5)) for m in ("nearest", "linear")),
    *(
        (
            10,
            f'y = Resize<mode="{mode}">(x, s)  t = Abs(s)  y2 = Resize<mode="{mode}">(x, t)',
            scales(1, 1, *s),
        )
        for mode in ("nearest", "linear")
        for s in ((1.7, 3), (0.7, 0.6), (0.7, 2.5))
    ),
    (11, 'y = Resize<mode="cubic">(x, e, s)', f"float[0] e = {{}}, {scales(1, 1, 1.7, 0.6)}"),
    *(
        (
            11,
            f"""y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn",
                nearest_mode="{m}">(x, e, e, n)""",
            "float[0] e = {}, int64[4] n = {2, 4, 13, 3}",
        )
        for m in ("floor", "ceil")
    ),
    (
        11,
        'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, r, e, n)',
        "float[8] r = {0, 0, 0.2, 0.1, 1, 1, 0.9, 0.7}, float[0] e = {}, int64[4] n = {2, 4, 3, 3}",
    ),
    (10, "y = RoiAlign<output_height=2, output_width=3>(x, r, i)", ROIS),
    (7, "y = BatchNormalization<spatial=1>(x, s, b, m, v)", STATISTICS),
    (9, "y, y2, y3, y4, y5 = BatchNormalization<epsilon=0.1>(x, s, b, m, v)", STATISTICS),
    (13, "y, m2, v2, m3, v3 = BatchNormalization(x, s, b, m, v)", STATISTICS),
    (
        7,
        """m = ReduceMean<axes=[0], keepdims=0>(x)  v = Exp(m)
        y = BatchNormalization<spatial=0>(x, m, v, m, v)""",
    ),
    *(
        (
            8,
            f"""e = ReduceSum<axes=[1], keepdims=0>(x)  s = ReduceMax<axes=[1], keepdims=0>(e)
            y, y2 = Scan<num_scan_inputs=1, {directions} {SUM}>("", s, e)""",
        )
        for directions in ("", "directions=[1],")
    ),
    # These changed too, and need no adapter.
    (7, "y = MaxPool<kernel_shape=[2, 2]>(x)  y2 = AveragePool<kernel_shape=[3, 2], pads=[1, 1, 1, 0]>(x)"),
    (7, 'y = LpPool<kernel_shape=[2, 3], p=3, strides=[2, 2], auto_pad="SAME_UPPER">(x)'),
    (7, "y = DepthToSpace<blocksize=2>(x)  y2 = ArgMax<axis=2>(x)  y3 = Flatten<axis=3>(x)"),
    (
        7,
        'w = Transpose<perm=[1, 0, 2, 3]>(x)  y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)',
    ),
    (9, "y = OneHot(i, d, v)", "int64[3] i = {0, 5, 2}, int64 d = {3}, float[2] v = {0, 1}"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}:{case[1][:50]}")
def test_an_old_operator_keeps_its_values(case):
    new = assert_same_values(model_of(*case))
    for output, result in zip(new.graph.output, run(new, X), strict=True):
        element = onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, [None] * result.ndim))
    onnx.checker.check_model(new, full_check=True)


def test_every_operator_whose_old_form_is_no_longer_valid_has_an_adapter():
    def defaults(schema):
        return {name: str(attribute.default_value) for name, attribute in schema.attributes.items()}

    changed = set()
    for name in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}:
        for opset in range(7, 18):
            if onnx.defs.has(name, opset):
                old, new = onnx.defs.get_schema(name, opset), onnx.defs.get_schema(name, 18)
                if new.deprecated or not defaults(old).items() <= defaults(new).items():
                    changed.add(name)
    # These two gained an attribute whose default is not the old behaviour.
    assert changed | {"Resize", "RoiAlign"} == ADAPTERS.keys() | TYPED_ADAPTERS.keys()


def test_softmax_over_the_proven_last_axis_stays_one_node():
    body = "s = Shape(x)  r = Reshape(x, s)  u = Unsqueeze<axes=[0]>(r)  y = Softmax<axis=4>(u)"
    assert "Flatten" not in operators(assert_same_values(model_of(11, body)))


def test_softmax_does_not_trust_a_stale_rank():
    stale = model_of(11, "a = Neg(x)  y = Softmax(a)", "float[2, 120] a")
    assert "Flatten" in operators(upgraded(stale))


def test_softmax_of_an_empty_tensor_keeps_its_shape():
    assert_same_values(model_of(11, "y = Softmax(x)"), X[:, :, :0])


def test_subgraphs_and_functions_are_upgraded():
    text = """g (float[A, B, C, D] x) => (float[A, B, C, D] y) <bool c = {1}> { y = If(c) <
            then_branch = yes () => (float[A, B, C, D] r) { a = Softmax<axis=3>(x)  r = local.F(a) },
            else_branch = no () => (float[A, B, C, D] r) { r = Clip<max=0.0>(x) } > }
        <domain: "local", opset_import: ["": 9]> F (a) => (c) { b = Softmax(a)  c = Clip<max=0.009>(b) }"""
    new = assert_same_values(parse(9, text))
    assert [opset.version for opset in new.functions[0].opset_import] == [18]
    branches = [[node.op_type for node in branch.g.node] for branch in new.graph.node[0].attribute]
    assert branches == [["Softmax", "F"], ["Constant", "Clip"]]


def test_names_metadata_placement_and_weights_survive_beside_an_unknown_operator():
    old = model_of(9, "a = other.Mystery(x, w)  b = Softmax(a)  y = Clip<min=0.0>(b)", "float[1] w = {1}")
    old.ir_version = 11
    old.configuration.add(name="pair", num_devices=2)
    for index, node in enumerate(old.graph.node):
        node.name = f"n{index}"
        node.metadata_props.add(key="scope", value=node.op_type)
        node.device_configurations.add(configuration_id="pair", pipeline_stage=index)
    model = load_model(old).model
    weight = model.graph.initializers["w"].const_value
    upgrade(model)
    assert model.graph.initializers["w"].const_value is weight
    kept = {node.name: node.metadata_props["scope"] for node in model.graph if node.metadata_props}
    assert kept == {"n0": "Mystery", "n1": "Softmax", "n2": "Clip"}
    assert all(node.device_configurations[0].pipeline_stage == int(node.name[1]) for node in model.graph)
    names = {value.name for value in graphs.defined(model.graph)}
    assert {name for name in names if not name.startswith("autodiff/")} == {"x", "w", "a", "b", "y"}


def test_a_recent_model_is_left_alone():
    proto = model_of(21, "y = Softmax<axis=1>(x)")
    assert upgraded(proto) == to_proto(load_model(proto).model)


def test_a_scan_with_sequence_lengths_is_refused():
    old = model_of(8, f"y, y2 = Scan<num_scan_inputs=1, {SUM}>(n, x, x)", "int64[2] n = {1, 2}")
    with pytest.raises(AutodiffError, match=r"Scan_0.*sequence_lens"):
        upgraded(old)


def test_a_function_that_would_change_its_meaning_is_refused():
    text = """g (float[1, 1, 2, 2] x) => (float[1, 1, 1, 2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 16]> F (a) => (b) { b = GridSample(a, a) }"""
    with pytest.raises(AutodiffError, match=r"GridSample.*local::F"):
        upgraded(parse(20, text))
