from sampling import Fixed, Sample

IMAGE = (1, 2, 3, 4)


def scaled(attributes, scales, x=IMAGE, always=True, **keywords):
    body = f"y = Resize<{attributes}>(x, , scales)"
    return Sample(body, x=x, scales=Fixed([float(scale) for scale in scales], always), **keywords)


def sized(attributes, sizes, x=IMAGE):
    return Sample(f"y = Resize<{attributes}>(x, , , sizes)", x=x, sizes=sizes)


def cropped(attributes):
    return Sample(
        f'y = Resize<{attributes}, coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , sizes)',
        x=(4, 5),
        roi=Fixed([0.9, 0.3, 0.2, 1.4]),
        sizes=[3, 7],
    )


SAMPLES = [
    scaled('nearest_mode="floor", coordinate_transformation_mode="asymmetric"', [1, 1, 2, 3]),
    scaled('nearest_mode="ceil"', [1, 2, 0.7, 2], always=False),
    scaled(
        'nearest_mode="round_prefer_ceil", coordinate_transformation_mode="tf_half_pixel_for_nn"', [1.5], (5,)
    ),
    scaled('mode="linear"', [1, 1, 2, 2]),
    # A scale that leaves its size alone still interpolates, unless all sizes stay.
    scaled('mode="linear", axes=[-1, 2]', [1.2, 2]),
    scaled('mode="linear", axes=[3, 2]', [1.2, 1.1]),
    scaled(
        'mode="linear", coordinate_transformation_mode="half_pixel_symmetric"', [1, 1, 1.5, 0.6], opset=19
    ),
    scaled('mode="linear", antialias=1', [1, 0.3], (2, 14)),
    scaled('mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1', [1.5, 1.7], (3, 6)),
    scaled('mode="cubic"', [1, 1.1, 1.5, 1], (1, 3, 4, 2), always=False),
    sized('mode="cubic", axes=[1, 2], keep_aspect_ratio_policy="not_larger"', [9, 7], (1, 2, 6, 2)),
    sized('mode="linear", coordinate_transformation_mode="align_corners"', [1, 1, 3, 2, 5], (1, 1, 2, 3, 2)),
    sized('mode="cubic", antialias=1, coordinate_transformation_mode="pytorch_half_pixel"', [1, 4], (3, 13)),
    sized('mode="linear", axes=[3, 2], keep_aspect_ratio_policy="not_larger"', [9, 5]),
    sized('keep_aspect_ratio_policy="not_smaller"', [2, 2], (3, 7)),
    cropped('mode="linear", extrapolation_value=2.0'),
    cropped('mode="nearest"'),
]
