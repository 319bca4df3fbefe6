import numpy as np
import pytest
from releases import needs_recent
from support import assert_gradients_match, compile_model, gradients, normal, parse, run

from onnx_autodiff import AutodiffError

TOO_FEW_BINS = """g (float[1, {}, 2] x) => (float[1, 6, 1] y) <int64 n = {{6}}> {{
    y = DFT<inverse=1, onesided=1>(x, n) }}"""


def test_a_real_inverse_with_the_wrong_number_of_bins_gets_no_gradient():
    needs_recent("a real inverse DFT")
    x = normal(1, 3, 2)
    got = run(parse(TOO_FEW_BINS.format(3)), {"x": x})["y"]
    assert not np.allclose(got[..., 0], np.fft.irfft(x @ [1, 1j], 6), atol=1e-3)
    with pytest.raises(AutodiffError, match="slice or pad them to 4"):
        compile_model(TOO_FEW_BINS.format(3))
    dynamic = compile_model(TOO_FEW_BINS.format("N"))
    with pytest.raises(Exception, match="Reshape"):
        gradients(dynamic, {"x": x}, {"y": normal(1, 6, 1)})


def test_a_signal_without_its_last_axis():
    source = parse("""g (float[B, N] x, float[4] w) => (float[B, F, 3, 2] y) <int64 hop = {3}> {
        y = STFT(x, hop, w) }""")
    assert_gradients_match(source, compile_model(source), {"x": normal(2, 11), "w": normal(4)})
