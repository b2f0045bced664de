"""Optimizers, with the training loops that drive them."""
