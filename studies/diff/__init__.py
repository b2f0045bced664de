"""Comparing training runs: pairs that are the same, and pairs that are not."""
