"""Reading training data, and fitting it to a model's inputs."""
