"""The numerical check."""
