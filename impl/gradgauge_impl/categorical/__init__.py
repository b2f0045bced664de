"""Categorical distributions with the interface of DI-engine's `Pd` classes."""

from gradgauge_impl.categorical.distributions import CategoricalPd, CategoricalPdPytorch, Pd

__all__ = ["CategoricalPd", "CategoricalPdPytorch", "Pd"]
