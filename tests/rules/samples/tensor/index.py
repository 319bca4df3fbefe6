import numpy as np
from sampling import Fixed, Sample

SAMPLES = [
    Sample("y = Gather(x, i)", x=(2, 3), i=np.array([[1, -1], [1, -2]], np.int32)),
    Sample("y = Gather(x, i)", x=(4, 3), i=[[1, -1], [1, 0]]),
    Sample("y = Gather<axis=-2>(x, i)", x=(2, 4, 2), i=np.array([3, -4, 3], np.int32)),
    Sample("y = Gather<axis=1>(x, i)", x=(2, 3), i=np.int32(-1)),
    Sample("y = Gather<axis=1>(x, i)", x=(2, 4), i=Fixed([-3, -2], always=True)),
    Sample("y = Gather(x, i)", x=(3,), i=[-1, 0, 1]),
    Sample("s = Squeeze(x) y = Gather<axis=-1>(s, i)", x=(2, 1, 3), i=[2, 2]),
    Sample(
        "y = GatherElements<axis=-1>(x, i)", x=(3, 3), i=np.array([[0, 0, -1, 1], [1, 2, 1, 1]], np.int32)
    ),
    Sample("y = GatherND(x, i)", x=(2, 3, 2), i=[[0, -1], [0, 2], [1, 0]]),
    Sample("y = GatherND<batch_dims=1>(x, i)", x=(2, 3, 2), i=Fixed([[[1], [1]], [[-1], [0]]], always=True)),
    Sample("y, i = TopK<axis=0, largest=0>(x, k)", x=(4, 2), k=[2]),
    Sample("y = Unique(x)", x=(2, 3)),
    Sample("y = Unique<axis=-1, sorted=0>(x)", x=(2, 3)),
    Sample("y = Compress(x, c)", x=(2, 3), c=[False, True, True, False, True]),
    Sample("y = Compress<axis=-1>(x, c)", x=(2, 3), c=[False, True]),
]
