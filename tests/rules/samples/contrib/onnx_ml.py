import numpy as np
from sampling import Sample, positive, spread

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
# Scores stay between 0 and 1, where PROBIT is defined.
ONE_ROW = "coefficients=[0.1, -0.15], intercepts=[0.5]"
THREE_ROWS = "coefficients=[0.1, -0.15, 0.05, 0.1, -0.1, 0.0], intercepts=[0.5, 0.4, 0.6]"


def linear(text, x=(3, 2)):
    is_binary_logistic = "Classifier" in text and ONE_ROW in text and "LOGISTIC" in text
    recent = "a binary classifier's probabilities" if is_binary_logistic else None
    return Sample(text.replace("= Linear", "= ai.onnx.ml.Linear"), x=x, step=0.02, recent=recent)


SAMPLES = [
    Sample("y = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, -3.0]>(x)", x=(3, 2)),
    Sample("y = ai.onnx.ml.Scaler<offset=[1.0], scale=[0.5]>(x)", x=(3,)),
    *(Sample(f'y = ai.onnx.ml.Normalizer<norm="{norm}">(x)', x=(2, 4)) for norm in ("L1", "L2")),
    Sample('y = ai.onnx.ml.Normalizer<norm="MAX">(x)', x=positive(2, 3) * np.float32([1, -3, 1])),
    Sample("y = ai.onnx.ml.Imputer<imputed_value_floats=[2.0], replaced_value_float=9.0>(x)", x=(2, 3)),
    Sample("y = ai.onnx.ml.ArrayFeatureExtractor(x, at)", x=(2, 3), at=[2, 0, 2]),
    Sample("y = ai.onnx.ml.ArrayFeatureExtractor(x, at)", x=(3,), at=[[1], [0]]),
    Sample(
        "y = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2, 3, 1]>(a, b, c)", a=(2, 2), b=(2, 2), c=(2, 3)
    ),
    linear(f"y = LinearRegressor<{ONE_ROW}>(x)", x=spread(2)),
    linear(f'y = LinearRegressor<{ONE_ROW}, post_transform="LOGISTIC">(x)'),
    linear(f'y = LinearRegressor<{THREE_ROWS}, targets=3, post_transform="SOFTMAX">(x)'),
    *(
        linear(f'label, y = LinearClassifier<{rows}, classlabels_ints={labels}, post_transform="{name}">(x)')
        for rows, labels in ((ONE_ROW, [0, 1]), (THREE_ROWS, [0, 1, 2]))
        for name in TRANSFORMS
        if (rows, name) != (ONE_ROW, "PROBIT")
    ),
]
