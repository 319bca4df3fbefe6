"""Derivatives beyond one gradient: tangents, Jacobians, Hessians, and any of them for each example."""
