"""Losses, optimizers and adapters, as graph builders."""
