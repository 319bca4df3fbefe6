"""Reverse-mode differentiation: rules' registry, activity, the reverse walk, residuals."""
