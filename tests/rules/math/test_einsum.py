import pytest
from support import compile_model, count

from onnx_autodiff import AutodiffError

MODEL = 'g (float[B, 2, 3] a, float[3, 4] b) => (float[B, 2, 4] y) {{ y = Einsum<equation="{}">(a, b) }}'


def test_a_shared_weight_needs_no_sum_over_the_batch():
    assert count(compile_model(MODEL.format("bij,jk->bik")), "ReduceSum") == 0


@pytest.mark.parametrize("equation", ["bij->bik", "bj,jk->bk", "bij,jk->bix", "bij,jk->bii"])
def test_an_equation_that_does_not_fit_is_refused(equation):
    with pytest.raises(AutodiffError, match="Einsum"):
        compile_model(MODEL.format(equation))
