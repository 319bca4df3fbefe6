"""Operators that move, pick or make entries."""
