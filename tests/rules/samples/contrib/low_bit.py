"""The exact derivatives of bitsandbytes' product, and of quantized BERT layers and experts."""

import numpy as np
from sampling import Fixed, Sample, positive

MS = "com.microsoft"


def frozen(*shape, high=256):
    return Fixed(np.random.default_rng(shape).integers(0, high, shape).astype(np.uint8), always=True)


SAMPLES = [
    # 27 weights, so that the last block and the last byte are cut short.
    Sample(
        f"y = {MS}.MatMulBnb4<K=9, N=3, block_size=16, quant_type=1>(a, b, s)",
        a=(2, 2, 9),
        b=frozen(14),
        s=positive(2),
    ),
    Sample(
        f"y, y1 = {MS}.QAttention<num_heads=2, unidirectional=1>(x, w, b, xs, ws, mask, xz, wz, past)",
        x=frozen(2, 3, 4, high=4),
        w=frozen(4, 12, high=4),
        b=(12,),
        xs=np.float32(0.5),
        ws=positive(12) / 2,
        mask=np.array([4, 3], np.int32),
        xz=np.uint8(2),
        wz=np.uint8(1),
        past=(2, 2, 2, 1, 2),
    ),
    Sample(
        f"""y, n = {MS}.QEmbedLayerNormalization
        (ids, kinds, words, places, segments, g, b, mask, s1, s2, s3, s4, s5, z, z, z, z, z)""",
        recent="the statistics of a fused Add and LayerNormalization",
        ids=np.array([[0, 4, 4], [2, 1, 0]], np.int32),
        kinds=np.array([[0, 0, 1], [0, 1, 1]], np.int32),
        words=frozen(5, 4, high=8),
        places=frozen(4, 4, high=8),
        segments=frozen(2, 4, high=8),
        g=frozen(4, high=8),
        b=frozen(4, high=5),
        mask=np.array([[1, 1, 0], [1, 0, 0]], np.int32),
        z=np.uint8(3),
        **{f"s{i}": np.float32(0.3 + i / 10) for i in range(1, 6)},
    ),
    Sample(
        f"""y = {MS}.QMoE<k=2, activation_type="swiglu", swiglu_fusion=1, block_size=16>
        (x, logits, w1, s1, "", w2, s2)""",
        recent="QMoE",
        x=(2, 32),
        logits=(2, 3),
        w1=frozen(3, 32, 16),
        s1=Fixed(positive(3, 32, 2) / 30, always=True),
        w2=frozen(3, 32, 8),
        s2=Fixed(positive(3, 32, 1) / 30, always=True),
    ),
]
