"""Other uses of the stages, which stop before the gradients: evaluation, and what a run must know first."""
