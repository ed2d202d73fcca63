"""Compiles, loads and launches CUDA kernels."""
