import numpy as np
from sampling import Fixed, Sample, positive

OPERATORS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
NO_AXES = np.zeros(0, np.int64)
WITH_ZEROS = np.array([[1, 2, -1], [2, 0, 3], [0, 2, 0], [0, 0, 0]], np.float32)

SAMPLES = [
    *(Sample(f"y = Reduce{name}<keepdims=0>(x, axes)", x=(2, 3, 2), axes=[-1, 0]) for name in OPERATORS),
    Sample("y = ReduceLogSum<keepdims=0>(x, axes)", x=positive(2, 3), axes=[-1]),
    Sample("y = ReduceLogSumExp<keepdims=0>(x, axes)", x=(3,), axes=[-1, 0]),
    Sample("y = ReduceMean(x, axes)", x=(2, 3), axes=Fixed([-1], always=True)),
    Sample("y = ReduceMean<keepdims=0>(x)", x=(2, 3)),
    Sample("y = ReduceMax<keepdims=0>(x, axes)", x=(2, 3), axes=NO_AXES),
    Sample("y = ReduceMin(x, axes)", x=(2, 3, 2), axes=[0, 2], options={"ties": "first"}),
    Sample("y = ReduceMean<keepdims=0, noop_with_empty_axes=1>(x, axes)", x=(2, 3), axes=NO_AXES),
    Sample("y = ReduceL2<noop_with_empty_axes=1>(x)", x=(2, 3)),
    Sample("y = ReduceProd(x, axes)", x=WITH_ZEROS, axes=[1]),
]
