import numpy as np
from sampling import Sample

MS = "com.microsoft"
NORMED = {"x": (2, 3, 4), "skip": (2, 3, 4), "g": (4,), "b": (4,)}


def i32(*values):
    return np.array(values, np.int32)


SAMPLES = [
    Sample(f"y = {MS}.FusedMatMul<alpha=0.5, transA=1, transBatchB=1>(a, b)", a=(2, 3, 4), b=(3, 2, 5)),
    Sample(f"y = {MS}.TransposeMatMul<transB=1>(a, b)", a=(2, 3), b=(4, 3)),
    Sample(
        f'y = {MS}.FusedGemm<transB=1, activation="Elu", activation_alpha=0.5>(a, b, c)',
        a=(2, 3),
        b=(4, 3),
        c=(4,),
    ),
    Sample(
        f'y = {MS}.FusedConv<activation="Tanh", pads=[1, 0, 0, 0]>(x, w, b, z)',
        x=(1, 2, 2, 3),
        w=(2, 2, 2, 2),
        b=(2,),
        z=(1, 2, 2, 2),
    ),
    Sample(f"y = {MS}.Gelu(x) y1 = {MS}.QuickGelu(x)", x=(2, 3)),
    Sample(f"y = {MS}.BiasGelu(x, b) y1 = {MS}.FastGelu(x, b)", x=(2, 3), b=(3,)),
    Sample("y, y1 = SimplifiedLayerNormalization<axis=1>(x, g)", x=(2, 3, 4), g=(3, 4)),
    Sample(
        f"y, y1, y2, y3 = {MS}.SkipLayerNormalization(x, skip, g, shift, b)",
        shift=(4,),
        recent="statistics",
        **NORMED,
    ),
    Sample(
        f"y, y1, y2, y3 = {MS}.SkipSimplifiedLayerNormalization(x, skip, g, b)", recent="statistics", **NORMED
    ),
    Sample(
        f"y, n, y2 = {MS}.EmbedLayerNormalization(ids, kinds, words, places, segments, g, b)",
        ids=i32([0, 4, 4], [2, 1, 0]),
        kinds=i32([0, 0, 1], [0, 1, 1]),
        words=(5, 4),
        places=(4, 4),
        segments=(2, 4),
        sized=["words", "places", "segments", "g", "b"],
        g=(4,),
        b=(4,),
    ),
    Sample(
        f"y, y1 = {MS}.Attention<num_heads=2, unidirectional=1>(x, w, b, mask, past)",
        x=(2, 3, 2),
        w=(2, 12),
        b=(12,),
        mask=i32([1, 1, 1, 0], [1, 0, 1, 1]),
        past=(2, 2, 2, 1, 2),
    ),
    Sample(
        f"y = {MS}.MultiHeadAttention<num_heads=2>(q, k, v, b, mask, extra)",
        q=(2, 3, 4),
        k=(2, 4, 4),
        v=(2, 4, 6),
        b=(14,),
        mask=i32(3, 4),
        extra=(1, 2, 3, 4),
    ),
    Sample(
        f"""y, y1, y2 = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1,
        local_window_size=2>(q, k, v, pk, pv, last, longest, c, s)""",
        recent="the width of a window",
        q=(2, 1, 32),
        k=(2, 1, 16),
        v=(2, 1, 16),
        pk=(2, 1, 3, 16),
        pv=(2, 1, 3, 16),
        last=i32(3, 1),
        longest=np.int32(4),
        c=(4, 8),
        s=(4, 8),
    ),
]
