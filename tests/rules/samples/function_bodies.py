"""Operators that are differentiated through the body that their schema gives."""

import numpy as np
from sampling import Sample, positive, spread

LABELS = np.array([[0, 2], [-100, 1]])

SAMPLES = [
    Sample(
        "y, y1 = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, t, w)", x=(2, 3, 2), t=LABELS, w=positive(3)
    ),
    Sample('y = SoftmaxCrossEntropyLoss<reduction="none">(x, t)', x=(2, 3), t=[2, 0]),
    Sample("y = NegativeLogLikelihoodLoss<ignore_index=-100>(x, t)", x=(2, 3, 2), t=LABELS),
    Sample('y = NegativeLogLikelihoodLoss<reduction="sum">(x, t, w)', x=(2, 3), t=[2, 0], w=positive(3)),
    Sample("y = MeanVarianceNormalization(x)", x=(2, 2, 2, 3)),
    Sample("y = MeanVarianceNormalization<axes=[1]>(x)", x=(2, 5)),
    Sample(
        'y, y1 = CausalConvWithState<activation="silu">(x, w, b, past)',
        opset=27,
        x=(2, 2, 4),
        w=(2, 1, 3),
        b=(2,),
        past=(2, 2, 2),
        sized=["w"],
    ),
    Sample(
        "y, y1 = LinearAttention<q_num_heads=2, kv_num_heads=1>(q, k, v, past, decay, rate)",
        opset=27,
        q=(2, 3, 4),
        k=(2, 3, 2),
        v=(2, 3, 3),
        past=(2, 1, 2, 3),
        decay=spread(2, 3, 1, low=-1, high=0),
        rate=spread(2, 3, 1, low=0, high=1),
    ),
]
