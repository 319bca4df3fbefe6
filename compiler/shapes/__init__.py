"""What is provable about each tensor: its type, its shape and, for small ones, its contents."""
