"""Patterns of nodes that are differentiated as one operator."""
