import runpy
from pathlib import Path

import onnx
from releases import needs_recent
from sampling import table

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.autodiff.context import CALL
from onnx_autodiff.compiler.autodiff.registry import DECOMPOSITIONS, RULES
from onnx_autodiff.passes.reporting.catalogue import catalogue

TESTS = Path(__file__).parents[2]

# Operators that finite differences on one row cannot judge, under the file that tests them.
WITHOUT_A_SAMPLE = {
    "rules/control/test_control.py": "Scan",
    "rules/contrib/test_fused.py": "SwiGLU",
    "rules/ml/test_onnx_ml.py": "ai.onnx.ml::TreeEnsembleRegressor",
    "rules/test_no_derivative.py": """
        Bernoulli BitCast MelWeightMatrix Multinomial RandomNormalLike RandomUniformLike
        ai.onnx.ml::Binarizer ai.onnx.ml::LabelEncoder ai.onnx.ml::OneHotEncoder ai.onnx.ml::TreeEnsemble
        ai.onnx.ml::TreeEnsembleClassifier""",
    "rules/quantized/test_recurrent.py": "com.microsoft::DynamicQuantizeLSTM",
    "rules/quantized/test_operators.py": """
        ConvInteger DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul QuantizeLinear
        com.microsoft::DequantizeLinear com.microsoft::DynamicQuantizeMatMul com.microsoft::QGemm
        com.microsoft::QLinearAdd com.microsoft::QLinearAveragePool com.microsoft::QLinearConcat
        com.microsoft::QLinearGlobalAveragePool com.microsoft::QLinearLeakyRelu com.microsoft::QLinearMul
        com.microsoft::QLinearSigmoid com.microsoft::QLinearSoftmax com.microsoft::QLinearWhere
        com.microsoft::QuantizeLinear""",
}


def has_floats(ports):
    return any("float" in kind or "double" in kind for port in ports for kind in port.types)


def test_every_standard_operator_on_floats_is_accounted_for():
    methods = {entry.name: entry.method for entry in catalogue()}
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
    loadable = {schema.name for schema in schemas if schema.since_version <= limits.MAX_OPSET}
    on_floats = {x.name for x in schemas if has_floats(x.inputs) and has_floats(x.outputs)}
    handled = ("rule", "decomposition", "function body", "no derivative")
    assert {name for name in on_floats & loadable if methods[name] not in handled} == set()
    assert {name for name in on_floats - loadable if methods[name] != "too new"} == set()


def test_every_rule_and_decomposition_has_a_sample_or_a_test():
    sampled = {name for rows in table().values() for row in rows for name in row.operators}
    excused = {name for names in WITHOUT_A_SAMPLE.values() for name in names.split()}
    assert {*RULES, *DECOMPOSITIONS} - sampled - excused - {CALL} == set()
    for file, names in WITHOUT_A_SAMPLE.items():
        text = (TESTS / file).read_text()
        assert [name for name in names.split() if name.rpartition("::")[2] not in text] == [], file


def test_the_page_is_current():
    needs_recent("the list of operators")
    generator = runpy.run_path(str(TESTS.parent / "docs" / "make_operators.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["current_page"](), (
        "Run `make operators`."
    )
