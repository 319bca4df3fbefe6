import pytest
from support import LOCAL, compile_model, parse

from onnx_autodiff import AutodiffError


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("com.microsoft.InPlaceAccumulatorV2(total, x)", "input 0, 'total'.*in place"),
        (
            "com.microsoft.Attention<past_present_share_buffer=1>(x, x, x, x, total)",
            "input 4, 'total'.*share_buffer",
        ),
    ],
)
def test_a_known_operator_is_refused_even_off_the_path(node, cause):
    text = f"top (float[2] x, float[2] total) => (float[2] y) {{ y = Exp(x)  [culprit] idle = {node} }}"
    with pytest.raises(AutodiffError, match=f"'culprit'.*'top'.*{cause}"):
        compile_model(text)


def test_a_call_modifies_what_its_callee_does():
    source = parse(
        f"""top (float[2] x, float[2] buffer) => (float[2] y) {{ [outer] y = local.A(x, buffer) }}
        {LOCAL} A (p, q) => (r) {{ r = local.B(q, p) }}
        {LOCAL} B (u, v) => (w) {{ [culprit] w = Add(u, v) }}"""
    )
    source.functions[1].node[0].metadata_props.add(key="autodiff.modifies", value="0")
    with pytest.raises(AutodiffError, match=r"'culprit'.*'local::B'.*'u'.*'q'.*'buffer' at node 'outer'"):
        compile_model(source)
