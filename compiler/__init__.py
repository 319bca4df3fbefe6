"""The vocabulary that passes and rules share."""
