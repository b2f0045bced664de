"""Comparing two recordings, and naming the first place where the runs part."""
