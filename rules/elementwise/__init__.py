"""Operators that treat each entry by itself."""
