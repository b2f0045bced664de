"""Calls that were recorded in a training step: torch's operators and custom Functions."""
