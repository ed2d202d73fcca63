"""Compiles, loads and launches HIP kernels, on a GPU or in the simulator."""
