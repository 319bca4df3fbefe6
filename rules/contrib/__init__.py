"""Operators outside the default domain."""
