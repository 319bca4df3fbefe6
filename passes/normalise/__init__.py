"""Brings every model to the one form that the rules know."""
