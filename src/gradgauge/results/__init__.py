"""Verdicts on measurements, and how they are stored and read."""
