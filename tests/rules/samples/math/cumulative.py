import numpy as np
from sampling import Sample

WITH_ZEROS = np.array([[1, 2, -1, 0.5], [2, 0, 1.5, -1], [0, 2, 0, 1.5], [0, 0, 0, 2]], np.float32)

SAMPLES = [
    Sample("y = CumSum(x, axis)", x=(3, 2), axis=np.int32(0)),
    Sample("y = CumSum<exclusive=1, reverse=1>(x, axis)", x=(2, 3), axis=-1),
    Sample("y = CumProd(x, axis)", x=WITH_ZEROS, axis=1, opset=26),
    Sample("y = CumProd<exclusive=1, reverse=1>(x, axis)", x=WITH_ZEROS, axis=-1, opset=26),
]
