import onnx
import pytest
from sampling import spread
from support import LOCAL, assert_gradients_match, compile_model, parse

from onnx_autodiff import AutodiffError

HALVING = "kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1"
SKIPPING = "kernel_shape=[1, 2], strides=[2, 2], ceil_mode=1"
CASES = [
    (f"MaxPool<{HALVING}>", (5, 5)),
    (f"LpPool<{HALVING}>", (5, 4)),
    (f"AveragePool<{HALVING}, count_include_pad=1>", (5, 5)),
    # One axis drops a window, and the other rounds up.
    ("AveragePool<kernel_shape=[2, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>", (5, 4)),
    (f"MaxPool<{SKIPPING}>", (4, 5)),
    (f"AveragePool<{SKIPPING}, count_include_pad=1>", (4, 5)),
    ("MaxPool<kernel_shape=[2], dilations=[2], strides=[3], pads=[1, 1], ceil_mode=1>", (5,)),
    (
        "AveragePool<kernel_shape=[2, 1, 2], strides=[2, 2, 2], pads=[1, 0, 0, 1, 0, 1], ceil_mode=1>",
        (3, 2, 4),
    ),
    ('LpPool<kernel_shape=[1], strides=[3], auto_pad="SAME_UPPER", ceil_mode=1>', (6,)),
    ('AveragePool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER", count_include_pad=1>', (6,)),
]


def source_of(body, sizes):
    """Declared as onnx infers it, like an exporter's file."""
    text = f"g (float[N, 2, {', '.join(map(str, sizes))}] x) => (y) {{ {body} }}"
    return onnx.shape_inference.infer_shapes(parse(text, opset=19))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("pool", "sizes"), CASES)
def test_where_onnx_counts_other_windows_than_the_kernel(pool, sizes, dynamic):
    source = source_of(f"p = {pool}(x)  y = Tanh(p)", "?" * len(sizes) if dynamic else sizes)
    assert_gradients_match(source, compile_model(source), {"x": spread(1, 2, *sizes)}, 0.002, directions=1)


def test_indices_that_a_crop_would_change_are_refused():
    source = source_of(f"p, at = MaxPool<{SKIPPING}>(x)  f = Cast<to=1>(at)  y = Mul(p, f)", (4, 5))
    with pytest.raises(AutodiffError, match="indices of node 'MaxPool_0'"):
        compile_model(source)


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_an_output_padding(padding):
    body = f"""w = Constant<value = float[2, 1, 4] {{1, 2, 3, 4, -1, 0, 2, 1}}>()
        p = ConvTranspose<strides=[2], output_padding=[1], auto_pad="{padding}">(x, w)  y = Sin(p)"""
    source = source_of(body, (4,))
    assert_gradients_match(source, compile_model(source, wrt="x"), {"x": spread(1, 2, 4)}, directions=1)


def test_a_function_that_pools_two_sizes():
    """onnxruntime inlines it, and then infers sizes that are dynamic to us."""
    source = parse(f"""g (float[1, 1, 5, 5] x) => (float[1, 1, ?, ?] y) {{ h = local.F(x)  y = local.F(h) }}
        {LOCAL} F (a) => (b) {{ p = AveragePool<{HALVING}, count_include_pad=1>(a)  b = Tanh(p) }}""")
    assert_gradients_match(source, compile_model(source), {"x": spread(1, 1, 5, 5)}, directions=1)
