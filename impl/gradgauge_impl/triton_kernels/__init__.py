"""Triton kernels, for CUDA and Ascend. Each module here imports Triton.

They keep to what triton-ascend accepts: no sorting, inline assembly, unsigned integers or `where`
on int64, and under 96 KB of live values. They use float64 only for float64 tensors.
"""
