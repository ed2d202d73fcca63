"""A GEMM with its tensors, and measuring one into a `Problem`."""
