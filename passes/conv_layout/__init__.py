"""Convolutions as matrix products: im2col and Winograd, on images with the channels last."""
