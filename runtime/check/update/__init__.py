"""The optimizer's arithmetic in NumPy, as the check's reference."""
