"""Norms, attention and recurrent layers."""
