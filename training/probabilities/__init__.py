"""Finds the logits behind a tensor that holds probabilities."""
