"""Optimizers that update all their tensors at once."""

from gradgauge_impl.optim.grda import GRDA
from gradgauge_impl.optim.rmsprop import FusedRMSprop

__all__ = ["GRDA", "FusedRMSprop"]
