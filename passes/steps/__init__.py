"""Passes that make a model a whole training step."""
