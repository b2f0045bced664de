"""Numba kernels for the CPU. Imported on first use, because importing Numba is slow."""
