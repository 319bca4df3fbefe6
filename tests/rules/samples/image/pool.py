from sampling import Sample

UNPOOL = "p, at = MaxPool<{0}>(x)  q = Mul(p, w)  y = MaxUnpool<{0}>(q, at)"

SAMPLES = [
    Sample("y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)", x=(2, 2, 4, 4)),
    Sample("y = MaxPool<kernel_shape=[2], dilations=[2], strides=[2], ceil_mode=1>(x)", x=(2, 2, 6)),
    Sample("y, y_at = MaxPool<kernel_shape=[2, 2, 1], storage_order=1>(x)", x=(1, 2, 3, 4, 2)),
    Sample(UNPOOL.format("kernel_shape=[2, 2], strides=[2, 2]"), x=(1, 2, 4, 4), w=(1, 2, 2, 2)),
    Sample(UNPOOL.format("kernel_shape=[3], strides=[1]"), x=(1, 2, 6), w=(1, 2, 4)),
    Sample("y = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(x)", x=(2, 2, 4, 5)),
    Sample("y = AveragePool<kernel_shape=[3, 2], pads=[1, 0, 2, 1]>(x)", x=(1, 2, 4, 3)),
    Sample('y = AveragePool<kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER">(x)', x=(2, 1, 6)),
    Sample(
        "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>(x)",
        x=(1, 2, 6),
    ),
    Sample("y = AveragePool<kernel_shape=[2], dilations=[3], pads=[1, 1]>(x)", opset=19, x=(1, 2, 7)),
    Sample("y = LpPool<kernel_shape=[2, 2], pads=[1, 0, 0, 0]>(x)", x=(1, 2, 3, 3)),
    Sample("y = LpPool<kernel_shape=[2], p=3, dilations=[2], strides=[2], ceil_mode=1>(x)", x=(1, 2, 6)),
    Sample("y = LpPool<kernel_shape=[2], p=1>(x)", x=(1, 2, 4)),
    Sample("y = GlobalAveragePool(x)", x=(2, 2, 3, 2)),
    Sample("y = GlobalMaxPool(x)", x=(2, 2, 3, 2)),
    Sample("y = GlobalLpPool<p=4>(x)", x=(2, 2, 3)),
    Sample("y = LRN<size=3, alpha=0.7, beta=0.6, bias=1.5>(x)", x=(2, 4, 2, 2)),
]
