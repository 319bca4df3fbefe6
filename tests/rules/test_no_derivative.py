import pytest
from numpy.testing import assert_array_equal
from releases import needs_recent
from support import f32, gradients, parse

from onnx_autodiff import differentiate

TREE = """nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], nodes_featureids=[0, 0, 0],
    nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[0.5, 0.0, 0.0],
    nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0]"""
# Each computes `h` from `x`, with the version of ai.onnx.ml that it needs.
BODIES = [
    ("h = Bernoulli(x)", 3),
    ("h = Multinomial(x)", 3),
    ("h = RandomNormalLike(x)", 3),
    ("h = RandomUniformLike(x)", 3),
    ("h = BitCast<to=6>(x)", 3),
    (
        """n = Constant<value_int=8>()  top = Constant<value_float=3.0>()  low = ReduceMin<keepdims=0>(x)
        h = MelWeightMatrix(n, n, n, low, top)""",
        3,
    ),
    ("h = ai.onnx.ml.Binarizer<threshold=0.5>(x)", 3),
    ("h = ai.onnx.ml.LabelEncoder<keys_floats=[0.25], values_floats=[2.0]>(x)", 3),
    ("h = ai.onnx.ml.OneHotEncoder<cats_int64s=[0, 1]>(x)", 3),
    (
        f"""label, h = ai.onnx.ml.TreeEnsembleClassifier<{TREE}, class_treeids=[0, 0], class_nodeids=[1, 2],
        class_ids=[0, 1], class_weights=[1.0, 1.0], classlabels_int64s=[0, 1]>(x)""",
        3,
    ),
    (
        """h = ai.onnx.ml.TreeEnsemble<n_targets=1, tree_roots=[0], nodes_featureids=[0],
        nodes_modes=uint8[1] {0}, nodes_splits=float[1] {0.5}, nodes_truenodeids=[0], nodes_trueleafs=[1],
        nodes_falsenodeids=[1], nodes_falseleafs=[1],
        leaf_targetids=[0, 0], leaf_weights=float[2] {1, 2}>(x)""",
        5,
    ),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("body", "ml_version"), BODIES)
def test_only_the_path_beside_the_operator_counts(body, ml_version):
    if "BitCast" in body:
        needs_recent("opset 26")
    text = f"""g (float[1, 2] x) => (float[1, 2] y) {{
        {body}  f = Cast<to=1>(h)  total = ReduceSum<keepdims=0>(f)  y = Add(x, total) }}"""
    source = parse(text, opset=26 if "BitCast" in body else 18)
    for entry in source.opset_import[1:]:
        entry.version = ml_version
    found = gradients(differentiate(source), {"x": f32([0.25, 0.75])}, {"y": f32([2, 3])})
    assert_array_equal(found["x"], [[2, 3]])
