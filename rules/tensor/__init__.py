"""Operators that move, gather or generate entries."""
