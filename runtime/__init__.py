"""Everything that executes a model."""
