"""A GEMM, a GPU and a kernel's limits as data, with no tensors."""
