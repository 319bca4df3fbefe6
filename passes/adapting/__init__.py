"""Passes that change which weights a model has and how its layers run, and their export."""
