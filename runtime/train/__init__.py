"""The training loop, from a model and data to a tuned model."""
