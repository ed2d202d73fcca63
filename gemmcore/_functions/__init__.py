"""Element-wise functions: their expressions, and tracing them from Python."""
