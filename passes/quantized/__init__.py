"""Quantized weights: finding, training and requantizing them, and the model without its rounding."""
