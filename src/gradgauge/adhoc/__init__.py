"""Routines that need no declaration: any optimizer, any function, and inputs from a file."""
