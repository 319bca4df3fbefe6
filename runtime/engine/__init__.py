"""Executing a model on onnxruntime."""
