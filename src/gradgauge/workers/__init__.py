"""Measuring groups of cases in processes that are allowed to die."""
