"""Finds a model's head, and replaces it or adds one."""
