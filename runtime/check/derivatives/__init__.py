"""Directional derivatives by finite differences, and their comparison with the gradients."""
