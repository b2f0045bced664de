"""Checking the calls of a training step: torch's operators, and custom Functions."""
