from sampling import Fixed, Sample, positive

CHANNELS = {"scale": (3,), "bias": (3,), "mean": (3,), "variance": positive(3)}

SAMPLES = [
    Sample("y = LayerNormalization(x, scale, bias)", x=(2, 2, 4), scale=(4,), bias=(4,)),
    Sample("y, y1, y2 = LayerNormalization<axis=1, epsilon=0.1>(x, scale)", x=(2, 2, 3), scale=(2, 3)),
    Sample("y = RMSNormalization<axis=1>(x, scale)", opset=23, x=(2, 2, 3), scale=(2, 3)),
    Sample("y = InstanceNormalization(x, scale, bias)", x=(2, 3, 2, 2), scale=(3,), bias=(3,)),
    Sample("y = GroupNormalization<num_groups=2>(x, s, b)", opset=21, x=(2, 4, 3), s=(4,), b=(4,)),
    Sample("y = BatchNormalization(x, scale, bias, mean, variance)", x=(2, 3, 2), **CHANNELS),
    Sample("y = BatchNormalization(x, scale, bias, mean, variance)", x=(2, 3), **CHANNELS),
    Sample(
        "y, m, v = BatchNormalization<training_mode=1>(x, scale, bias, mean, variance)",
        x=(2, 3, 2),
        **CHANNELS | {"mean": Fixed([0.1, 0.2, 0.3]), "variance": Fixed([1.0, 2.0, 3.0])},
    ),
    Sample("y = LpNormalization<axis=0>(x)", x=(2, 3)),
    Sample("y = LpNormalization<p=1>(x)", x=(2, 3)),
    Sample("y = MeanVarianceNormalization<axes=[0, 2]>(x)", x=(2, 2, 3)),
]
