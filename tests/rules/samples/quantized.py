"""The exact derivatives. tests/rules/quantized/test_operators.py has the straight-through estimates."""

import numpy as np
from sampling import Fixed, Sample, positive


def codes(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def frozen(*shape):
    return Fixed(codes(*shape), always=True)


def n_bits(bits, operands, **more):
    """20 inputs, so that the second block of 16 is cut short."""
    body = f"y = com.microsoft.MatMulNBits<K=20, N=3, bits={bits}, block_size=16>(a, b, s{operands})"
    scale = positive(3, 2) / 2**bits
    return Sample(body, a=(2, 2, 20), b=frozen(3, 2, 2 * bits), s=scale, **more)


SAMPLES = [
    Sample("y = DequantizeLinear(q, s)", q=codes(2, 3, dtype=np.int8), s=np.float32(0.01)),
    Sample("y = DequantizeLinear(q, s, z)", q=codes(2, 3, 2), s=positive(3) / 100, z=codes(3)),
    Sample("y = DequantizeLinear<axis=-2>(q, s, z)", q=codes(2, 3), s=positive(2) / 100, z=codes(2)),
    Sample(
        "y = DequantizeLinear<axis=1, block_size=2>(q, s, z)",
        opset=21,
        q=codes(2, 5),
        s=positive(2, 3) / 100,
        z=codes(2, 3),
    ),
    n_bits(4, ""),
    n_bits(4, ', z, "", bias', z=frozen(3, 1), bias=Fixed(positive(3), always=True)),
    n_bits(4, ", z", z=positive(3, 2)),
    n_bits(2, ", z", z=frozen(3, 1)),
    n_bits(8, ", z", z=frozen(3, 2)),
    Sample(
        "y = com.microsoft.MatMulIntegerToFloat(a, b, sa, sb, za, zb, bias)",
        a=codes(2, 3),
        b=codes(3, 4),
        sa=np.float32([0.01]),
        sb=positive(4) / 100,
        za=codes(1),
        zb=codes(4),
        bias=(4,),
        sized=["sa"],
    ),
    Sample(
        "y = com.microsoft.GatherBlockQuantized<block_size=16>(t, at, s)",
        t=frozen(3, 16),
        at=[2, 0, 2],
        s=positive(3, 2) / 10,
    ),
]
