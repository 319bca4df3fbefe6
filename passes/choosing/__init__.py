"""Which tensors get gradients, and the names by which users find them."""
