"""Data parallelism: a step as a gradient model and an update model."""
