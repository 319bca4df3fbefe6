"""Measures a model on data: validation, metrics and their plots."""
