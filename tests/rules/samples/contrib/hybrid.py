"""The layers of mixture-of-experts, hybrid and multimodal language models."""

import numpy as np
from sampling import Sample, positive, spread

MS = "com.microsoft"

SAMPLES = [
    Sample(
        f"""y = {MS}.MoE<k=2, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1>
        (x, logits, w1, b1, w2, b2)""",
        x=(1, 3, 2),
        logits=(3, 3),
        w1=(3, 6, 2),
        b1=(3, 6),
        w2=(3, 2, 3),
        b2=(3, 2),
    ),
    Sample(
        f'y, y1 = {MS}.CausalConvWithState<activation="silu", state_window=0>(x, w, b, past)',
        x=(2, 2, 4),
        w=(2, 1, 3),
        b=(2,),
        past=(2, 2, 2),
        sized=["w"],
    ),
    Sample(
        f"y, y1 = {MS}.LinearAttention<q_num_heads=1, kv_num_heads=2>(q, k, v, past, decay, rate)",
        q=(2, 3, 2),
        k=spread(2, 3, 2) / 2,
        v=(2, 3, 6),
        past=(2, 2, 2, 3),
        decay=-positive(2, 3, 2),
        rate=positive(2, 3, 2) / 2,
    ),
    Sample(
        f"y, y1 = {MS}.LinearAttentionGate(a, bias, scale, b)",
        a=(1, 3, 2),
        bias=(2,),
        scale=(2,),
        b=(1, 3, 2),
    ),
    Sample(
        f"h = {MS}.GatedRMSNorm(x, g, z) y = {MS}.GatedAdd(x, h, gate)",
        x=(2, 6),
        g=(3,),
        z=(2, 6),
        gate=(2, 1),
    ),
    Sample(
        f"""y = {MS}.MRotaryEmbedding<num_heads=2, rotary_embedding_dim=8, mrope_section=[2, 1, 1],
        mrope_layout=1>(x, at, c, s)""",
        x=(1, 2, 20),
        at=np.array([[[0, 1]], [[2, 2]], [[1, 0]]]),
        c=(3, 4),
        s=(3, 4),
    ),
]
