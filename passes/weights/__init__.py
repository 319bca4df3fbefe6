"""Which constants are learned weights, and what they are called."""
