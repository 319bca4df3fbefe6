import numpy as np
from sampling import Fixed, Sample, spread

REDUCTIONS = ("add", "mul", "max", "min")
# Clear of the values in the data, so that nothing is tied.
UPDATES = spread(2, 3) + np.float32(0.06)
WITH_ZEROS = np.array([0, 2, 0, 0, 3, 0, 0, 0, 1.5], np.float32)

SAMPLES = [
    Sample("y = ScatterElements(x, i, u)", x=(3, 3), i=np.array([[1, -1], [0, 1]], np.int32), u=(2, 2)),
    *(
        Sample(
            f'y = ScatterElements<axis=-1, reduction="{how}">(x, i, u)',
            x=(3, 2),
            i=[[0, -2, 0], [1, 0, 1]],
            u=UPDATES,
        )
        for how in REDUCTIONS
    ),
    Sample(
        'y = ScatterElements<reduction="mul">(x, i, u)', x=(3,), i=[0, 0, 1, 1, 1, 2, 2, 2, 2], u=WITH_ZEROS
    ),
    Sample("y = ScatterND(x, i, u)", x=(2, 3, 2), i=[[1, -1], [0, 1]], u=(2, 2)),
    Sample('y = ScatterND<reduction="add">(x, i, u)', x=(2, 3), i=[[1], [-1]], u=UPDATES),
    Sample('y = ScatterND<reduction="mul">(x, i, u)', x=(2, 3), i=[[1], [-1]], u=UPDATES),
    Sample('y = ScatterND<reduction="max">(x, i, u)', x=(2, 3), i=Fixed([[1], [-1]], always=True), u=UPDATES),
    Sample("y = TensorScatter(cache, u)", cache=(2, 3, 2), u=(2, 2, 2), opset=24),
    Sample(
        'y = TensorScatter<axis=1, mode="circular">(c, u, i)', c=(2, 3, 2), u=(2, 2, 2), i=[2, 1], opset=24
    ),
]
