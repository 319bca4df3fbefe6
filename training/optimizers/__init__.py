"""The optimizers, and the update around them."""
