"""Lowering, backward growth and stitching for the top graph."""
