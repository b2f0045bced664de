"""Experiments on gradgauge and its routines. Each is a nox session, and docs/ has its findings."""
