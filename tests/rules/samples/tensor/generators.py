import numpy as np
from sampling import Fixed, Sample

SAMPLES = [
    Sample("y = OneHot<axis=0>(i, depth, values)", i=[0, -1, 7, 1], depth=3, values=(2,)),
    Sample("y = Range(a, limit, d)", a=np.float32(0.5), limit=Fixed(np.float32(2.9)), d=np.float32(0.7)),
    Sample("eye = EyeLike<k=1>(x) y = Mul(eye, x)", x=(2, 3)),
]
