from sampling import Sample

VECTORS = "support_vectors=[0.5, -1.0, 0.2, 0.7, -0.8, 0.1, 1.1, 0.4], kernel_params=[0.4, 0.3, 3.0]"
TWO = f"""{VECTORS}, vectors_per_class=[3, 1], rho=[0.2], classlabels_ints=[0, 1],
    coefficients=[0.6, 0.3, 0.2, -1.1]"""
THREE = f"""{VECTORS}, vectors_per_class=[1, 2, 1], rho=[0.2, -0.1, 0.3], classlabels_ints=[0, 1, 2],
    coefficients=[0.6, -0.3, -0.3, -0.9, 0.9, 0.4, 0.1, -0.5]"""
PLAIN = "coefficients=[0.6, -0.3, 0.2, 0.5], rho=[0.2], kernel_params=[0.0, 0.0, 0.0]"


def regressor(attributes, x=(3, 2)):
    return Sample(f"y = ai.onnx.ml.SVMRegressor<{attributes}>(x)", x=x, step=0.01)


def classifier(attributes):
    return Sample(f"label, y = ai.onnx.ml.SVMClassifier<{attributes}>(x)", x=(3, 2))


SAMPLES = [
    regressor(PLAIN, x=(4,)),
    *(
        regressor(
            f'kernel_type="{kernel}", {VECTORS}, n_supports=4, coefficients=[0.6, -0.3, 0.2, 0.5], rho=[0.2]'
        )
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
    classifier(f'post_transform="SOFTMAX", {PLAIN}, classlabels_ints=[0, 1]'),
    classifier(f'kernel_type="POLY", {TWO}'),
    classifier(f'kernel_type="RBF", {THREE}'),
    classifier(f'prob_a=[-1.5, -2.0, -1.0], prob_b=[0.1, 0.0, -0.2], kernel_type="RBF", {THREE}'),
]
