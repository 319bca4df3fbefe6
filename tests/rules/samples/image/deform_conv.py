import numpy as np
from sampling import Sample, spread


def offsets(*shape):
    """Shifts of up to two pixels that stay clear of the kinks at whole pixels."""
    return np.round(spread(*shape, low=-2, high=1)) + spread(*shape, low=0.2, high=0.8, seed=1)


SAMPLES = [
    Sample("y = DeformConv(x, w, d)", x=(1, 2, 3, 4), w=(2, 2, 2, 2), d=offsets(1, 8, 2, 3), opset=19),
    Sample(
        "y = DeformConv<group=2, offset_group=3, strides=[2, 1], pads=[1, 0, 0, 1], dilations=[1, 2]>"
        "(x, w, d, b, mask)",
        x=(2, 6, 3, 4),
        w=(4, 3, 1, 2),
        d=offsets(2, 12, 2, 3),
        b=(4,),
        mask=(2, 6, 2, 3),
        opset=22,
    ),
]
