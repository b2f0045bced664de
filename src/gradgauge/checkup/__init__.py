"""Checking on a real card all that has been tested only on stand-ins."""
