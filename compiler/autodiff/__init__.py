"""Reverse-mode automatic differentiation: activity analysis, the reverse walk, summation and residuals."""
