from sampling import Fixed, Sample, spread


def conv(attributes, x, w, op="Conv", **more):
    return Sample(f"y = {op}<{attributes}>({', '.join(['x', 'w', *more])})", step=0.05, x=x, w=w, **more)


def transposed(attributes, x, w, **more):
    return conv(attributes, x, w, "ConvTranspose", **more)


SAMPLES = [
    conv("pads=[1, 1, 1, 1]", (2, 2, 4, 3), (3, 2, 3, 3), b=(3,)),
    conv("pads=[0, 2, 1, 0], strides=[2, 3], dilations=[2, 1]", (2, 2, 7, 6), (2, 2, 2, 3)),
    conv("group=2, strides=[2]", (2, 4, 6), (6, 2, 3)),
    conv("group=2, pads=[1, 0]", (2, 4, 4), Fixed(spread(6, 2, 3), always=True)),
    conv('auto_pad="SAME_UPPER", strides=[2, 2]', (1, 2, 6, 5), (2, 2, 3, 3)),
    conv('auto_pad="SAME_LOWER", kernel_shape=[2, 1, 2]', (1, 2, 3, 2, 3), (2, 2, 2, 1, 2)),
    conv('auto_pad="SAME_UPPER", strides=[6]', (1, 2, 12), (2, 2, 1)),
    conv('auto_pad="VALID"', (1, 1, 2, 3, 2, 3), (2, 1, 1, 2, 2, 2)),
    # One for each fast form of the weight gradient.
    conv("kernel_shape=[1, 1], strides=[2, 1], pads=[1, 0, 0, 0]", (2, 3, 5, 2), (2, 3, 1, 1)),
    conv("strides=[1, 2], dilations=[2, 1], pads=[1, 1, 0, 1]", (2, 8, 4, 4), (2, 8, 2, 3)),
    conv("group=3, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 2]", (2, 3, 4, 5), (3, 1, 3, 2)),
    conv("kernel_shape=[1]", (2, 2, 5), (2, 2, 1)),
    conv("group=2, kernel_shape=[2, 3], dilations=[2, 1], pads=[1, 1, 0, 1]", (2, 2, 3, 20), (2, 1, 2, 3)),
    conv("group=2, pads=[1, 1, 1, 1]", (2, 2, 3, 3), (4, 1, 3, 3)),
    transposed("strides=[2, 2]", (2, 2, 2, 3), (2, 3, 2, 2), b=(3,)),
    transposed("group=2, strides=[3], dilations=[2], output_padding=[1], pads=[1, 0]", (1, 4, 3), (4, 1, 3)),
    transposed('auto_pad="SAME_UPPER", strides=[2, 3]', (1, 2, 3, 2), (2, 1, 3, 2)),
    transposed('auto_pad="SAME_LOWER", strides=[2]', (2, 1, 3), (1, 2, 3)),
    transposed("output_shape=[4, 7], strides=[2, 3]", (1, 1, 2, 2), (1, 2, 3, 3)),
    Sample("y = Col2Im(x, image, block)", x=(2, 4, 4), image=[3, 3], block=[2, 2]),
    Sample(
        "y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]>(x, image, block)",
        x=(1, 8, 4),
        image=[4, 3],
        block=[2, 2],
    ),
]
