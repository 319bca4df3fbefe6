"""Brings functions, opsets and weights to the one form that later passes expect."""
