import numpy as np
from sampling import Fixed, Sample

SPLIT = {"q": (2, 4, 3, 2), "k": (2, 2, 4, 2), "v": (2, 2, 4, 3)}
MERGED = {"q": (2, 3, 8), "k": (2, 4, 4), "v": (2, 4, 6)}
PAST = {"pk": (2, 2, 1, 2), "pv": (2, 2, 1, 3)}
ONE_ROW_HIDDEN = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], bool)
POSITIONS = np.array([[0, 3, 3], [4, 1, 2]])

SAMPLES = [
    Sample("y = Attention<is_causal=1>(q, k, v)", opset=23, **SPLIT),
    Sample(
        """y, y1, y2, y3 = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=0.7, scale=0.9,
        qk_matmul_output_mode=1>(q, k, v, m, pk, pv)""",
        opset=23,
        recent="a soft cap beside a mask",
        m=(3, 5),
        **MERGED,
        **PAST,
    ),
    Sample(
        'y, "", "", y3 = Attention<qk_matmul_output_mode=3>(q, k, v, m)',
        opset=23,
        recent="a hidden row",
        m=ONE_ROW_HIDDEN,
        **SPLIT,
    ),
    Sample('y = Attention<is_causal=1>(q, k, v, "", "", "", n)', opset=24, n=[2, 4], **SPLIT),
    Sample("y = Attention<left_window_size=1, right_window_size=1>(q, k, v)", opset=25, **SPLIT),
    Sample("y = RotaryEmbedding(x, c, s, p)", opset=23, x=(2, 2, 3, 4), c=(5, 2), s=(5, 2), p=POSITIONS),
    Sample(
        "y = RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=4>(x, c, s)",
        opset=23,
        x=(2, 3, 12),
        c=(2, 3, 2),
        s=(2, 3, 2),
    ),
    Sample("y = com.microsoft.RotaryEmbedding(x, p, c, s)", x=(2, 3, 8), p=Fixed([1]), c=(5, 2), s=(5, 2)),
    Sample(
        "y = com.microsoft.RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=4>(x, p, c, s)",
        x=(2, 2, 3, 6),
        p=POSITIONS,
        c=(5, 2),
        s=(5, 2),
    ),
]
