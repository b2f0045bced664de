"""Deciding whether a result differs from the exact one by more than rounding explains."""
