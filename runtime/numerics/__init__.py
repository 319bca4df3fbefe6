"""The parts of the numerical check."""
