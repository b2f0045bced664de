"""Driving an optimizer, and all that is checked of it."""
