"""The operators of `ai.onnx.ml`, as scikit-learn's exporter writes them."""
