"""Changes a model's weights and modes for fine-tuning, and exports the result."""
