import numpy as np
from sampling import Fixed, Sample


def grid(lengths, align_corners, points=(2, 2, 3)):
    """Points inside and well outside an image, all clear of the kinks at whole and half pixels."""
    rng, lengths = np.random.default_rng(0), np.array(lengths[::-1])
    shape = (*points, len(lengths))
    pixels = rng.integers(-4, 2 * lengths + 4, shape) / 2 + rng.uniform(0.15, 0.35, shape)
    scaled = 2 * pixels / (lengths - 1) if align_corners else (2 * pixels + 1) / lengths
    return (scaled - 1).astype(np.float32)


def sampled(mode, padding, align_corners, lengths=(3, 4), opset=20):
    points = grid(lengths, align_corners, (2, 2, 3) if len(lengths) == 2 else (2, 2, 1, 3))
    return Sample(
        f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={align_corners}>(x, grid)',
        x=(2, 2, *lengths),
        grid=Fixed(points) if mode == "nearest" else points,
        opset=opset,
    )


SAMPLES = [
    sampled("bilinear", "zeros", 0, opset=18),
    sampled("linear", "border", 1),
    sampled("linear", "reflection", 0, (2, 3, 4)),
    sampled("bicubic", "zeros", 1, opset=18),
    sampled("cubic", "reflection", 1),
    sampled("nearest", "zeros", 0),
    sampled("nearest", "reflection", 1, (2, 3, 4)),
    Sample("y = AffineGrid(theta, size)", theta=(2, 2, 3), size=[2, 3, 4, 1], opset=20),
    Sample("y = AffineGrid<align_corners=1>(theta, size)", theta=(2, 3, 4), size=[2, 1, 2, 3, 4], opset=20),
]
