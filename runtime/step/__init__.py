"""Taking one training step."""
