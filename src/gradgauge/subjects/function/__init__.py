"""Functions and modules, with their gradients."""
