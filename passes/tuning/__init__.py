"""Rewrites that keep the values, and save time or memory."""
