"""Convolutions, pools and resampling."""
