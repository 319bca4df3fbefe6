import numpy as np
from sampling import Fixed, Sample

IMAGES = (2, 2, 4, 5)
# A box inside the image, one across its edge, and one smaller than a pixel.
BOXES = np.array([[0.33, 0.71, 3.87, 3.13], [-1.77, 1.23, 5.3, 5.91], [2.13, 1.21, 2.47, 1.43]], np.float32)


def aligned(attributes, boxes):
    body = f"y = RoiAlign<output_height=2, output_width=3, {attributes}>(x, boxes, images)"
    return Sample(body, x=IMAGES, boxes=boxes, images=[1, 0, 1], step=0.002)


SAMPLES = [
    aligned("sampling_ratio=0", BOXES),
    aligned(
        'sampling_ratio=2, spatial_scale=0.5, coordinate_transformation_mode="output_half_pixel"', 2 * BOXES
    ),
    aligned('mode="max"', Fixed(BOXES)),
    Sample(
        "y = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(x, boxes)",
        x=IMAGES,
        boxes=Fixed([[1.0, 1, 0, 7, 5], [0, -5, 3, 12, 12], [1, 4, 4, 2, 2]]),
    ),
]
