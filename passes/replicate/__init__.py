"""Data parallel training: a step as a gradient model and an update model, with an all-reduce between."""
