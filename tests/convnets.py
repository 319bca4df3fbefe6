"""Random convolutional networks, wide enough for the rewrites of `--tune cpu`, and pictures for them."""

import numpy as np
from weights import with_weights

CHANNELS = 16
# `{x}` is a layer's input and `{y}` its result. Each comes with the shapes of its weights.
CONVOLUTIONS = [
    ("{y} = Conv<pads=[1, 1, 1, 1]>({x}, {y}w, {y}b)", {"w": (CHANNELS, CHANNELS, 3, 3), "b": (CHANNELS,)}),
    ("{y} = Conv<pads=[1, 1, 1, 1]>({x}, {y}w)", {"w": (CHANNELS, CHANNELS, 3, 3)}),
    ("{y}c = Conv<pads=[1, 1, 1, 1]>({x}, {y}w)  {y} = Add({y}c, {x})", {"w": (CHANNELS, CHANNELS, 3, 3)}),
    ("{y} = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>({x}, {y}w)", {"w": (CHANNELS, CHANNELS, 3, 3)}),
    (f"{{y}} = Conv<pads=[1, 1, 1, 1], group={CHANNELS}>({{x}}, {{y}}w)", {"w": (CHANNELS, 1, 3, 3)}),
    ("{y} = Conv({x}, {y}w)", {"w": (CHANNELS, CHANNELS, 1, 1)}),
]
NORMS = [
    ("{y} = Identity({x})", {}),
    ("{y} = BatchNormalization({x}, {y}s, {y}b, mean, variance)", {"s": (CHANNELS,), "b": (CHANNELS,)}),
]
KINKS = [
    ("{y} = Relu({x})", {}),
    ("{y} = Clip({x}, zero, one)", {}),
    ("{y} = Max({x}, zero)", {}),
    ("{y} = Abs({x})", {}),
    ("{y} = LeakyRelu({x})", {}),
    ("{y}r = Relu({x})  {y} = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>({y}r)", {}),
    ("{y} = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>({x})", {}),
]
ENDINGS = ["Identity({x})", "GlobalAveragePool({x})", "GlobalMaxPool({x})", "ReduceMax({x}, across)"]


def random_convnet(random):
    """A model with the input `x` and the output `y`, and the names of its weights."""
    rng = np.random.default_rng(random.getrandbits(32))
    layers = [
        random.choice(kind) for _ in range(random.randint(2, 3)) for kind in (CONVOLUTIONS, NORMS, KINKS)
    ]
    lines, weights, x = [], {}, "x"
    for index, (text, shapes) in enumerate(layers):
        lines.append(text.format(x=x, y=f"v{index}"))
        x = f"v{index}"
        for suffix, shape in shapes.items():
            weights[x + suffix] = (rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype(np.float32)
    text = f"""g (float[N, {CHANNELS}, 16, 16] x) => (float[N, {CHANNELS}, H, W] y)
        <float zero = {{0}}, float one = {{1}}, int64[1] across = {{3}}>
        {{ {"  ".join(lines)}  y = {random.choice(ENDINGS).format(x=x)} }}"""
    statistics = {"mean": np.zeros(CHANNELS, np.float32), "variance": np.ones(CHANNELS, np.float32)}
    return with_weights(text, 19, **weights, **statistics), list(weights)


def flat_pictures(random):
    """A small patch of noise on an even background."""
    pictures = np.full((2, CHANNELS, 16, 16), random.choice([0, 0, 0.5]), np.float32)
    pictures[:, :, 5:8, 6:9] = np.random.default_rng(random.getrandbits(32)).random((2, CHANNELS, 3, 3))
    return pictures
