import numpy as np
from sampling import Sample, spread

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, attributes="", inputs="", outputs="y, yh", recent=None):
    passes, width = 1 + ("bidirectional" in attributes), 2 * GATES[op]
    shapes = {"w": (width, 2), "r": (width, 2), "b": (2 * width,), "h": (3, 2), "c": (3, 2), "p": (6,)}
    names = f"w, r, {inputs}".rstrip(", ")
    values = {
        name: spread(passes, *shape, low=-0.8, high=0.8, seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
        if name in names.split(", ")
    }
    values |= {"n": np.array([2, 0, 4], np.int32)} if "n" in names else {}
    listed = f"hidden_size=2, {attributes}".rstrip(", ")
    return Sample(f"{outputs} = {op}<{listed}>(x, {names})", x=(4, 3, 2), recent=recent, **values)


SAMPLES = [
    layer("RNN"),
    layer("RNN", 'direction="bidirectional"', "b, n, h", recent="an RNN over no steps"),
    layer("GRU", 'direction="reverse"', "b", outputs='"", yh'),
    layer("GRU", 'direction="bidirectional", linear_before_reset=1', "b, n, h"),
    layer("LSTM", outputs="y"),
    layer("LSTM", 'direction="reverse"', "b, n, h, c, p", outputs="y, yh, yc"),
    layer("LSTM", "input_forget=1", "b", outputs='"", "", yc'),
]
