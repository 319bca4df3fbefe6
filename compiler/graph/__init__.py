"""Walking and editing onnx-ir graphs."""
