import numpy as np
from sampling import Fixed, Sample

FAR = 2**63 - 1


def fixed(*values):
    return Fixed(list(values), always=True)


SAMPLES = [
    Sample("y = Concat<axis=-1>(a, b, a)", a=(2, 1), b=(2, 3)),
    Sample("y = Concat<axis=0>(a, b, a)", a=Fixed([[1.0, 2.0]]), b=(2, 2)),
    Sample("y1, unused, y2 = Split<axis=-1>(x, sizes)", x=(2, 5), sizes=[2, 1, 2]),
    Sample("y1, y2 = Split<num_outputs=2>(x)", x=(5, 2)),
    Sample("y = Slice(x, s, e)", x=(4, 5), s=np.array([1, -3], np.int32), e=np.array([3, 9], np.int32)),
    Sample("y = Slice(x, s, e, a)", x=(4, 5), s=fixed(-9, 2), e=fixed(-1, FAR), a=fixed(-1, 0)),
    Sample("y = Slice(x, s, e, a, k)", x=(4, 7), s=[-2, 1], e=[-FAR, 4], a=[1, 0], k=[-2, 2]),
    Sample("y = Slice(x, s, e, a, k)", x=(3, 7), s=[1, 1], e=[3, FAR], a=fixed(0, -1), k=fixed(1, 3)),
    Sample(
        "y = Slice(x, s, e, a, k)", x=(3, 4), s=fixed(-1, 2), e=fixed(-FAR, 0), a=fixed(0, 1), k=fixed(-1, -1)
    ),
]
