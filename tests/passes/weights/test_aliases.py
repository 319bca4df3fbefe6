import pytest
from support import compile_model, manifest, parse

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.passes.weights.aliases import find_aliases


def model_of(body):
    return parse(f"""g (float[2] x) => (float[2] y)
        <float[2, 2] val_1 = {{1, 2, 3, 4}}, float[2, 2] val_2 = {{4, 3, 2, 1}},
         float[2] "fc.bias" = {{1, 2}}>
        {{ {body} }}""")


def aliases(model):
    return find_aliases(load_model(model).model)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('p = MatMul(x, val_1)  y = Add("fc.bias", p)', {"val_1": "fc.weight"}),
        ('["/layers/layers.0/up/MatMul"] y = MatMul(x, val_1)', {"val_1": "layers.0.up.weight"}),
        ('["/rnn/GRU"] y = GRU(x, val_1, val_2)', {"val_1": "rnn.weight_ih", "val_2": "rnn.weight_hh"}),
        ("t = Transpose(val_1)  [node_linear_3] y = MatMul(x, t)", {"val_1": "linear_3.weight"}),
        (
            '["/up/MatMul"] p = MatMul(x, val_1)  ["/up/MatMul_1"] y = MatMul(p, val_2)',
            {"val_1": "up.weight", "val_2": "up.weight_1"},
        ),
        ('p = MatMul(x, val_1)  q = Add(p, "fc.bias")  y = Add(q, "fc.bias")', {}),
    ],
)
def test_an_alias_comes_from_a_bias_or_a_scope_and_is_unique(body, expected):
    assert aliases(model_of(body)) == expected


def test_the_scopes_in_metadata_name_the_module():
    model = model_of("[node_linear] y = MatMul(x, val_1)")
    model.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'mlp', 'mlp.up', 'linear']"
    )
    assert aliases(model) == {"val_1": "mlp.up.weight"}


def test_a_glob_matches_an_alias():
    model = model_of('p = MatMul(x, val_1)  q = Add(p, "fc.bias")  y = MatMul(q, val_2)')
    assert list(manifest(compile_model(model, wrt="fc.*"))["gradients"]) == ["val_1", "fc.bias"]
