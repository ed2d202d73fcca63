"""The public calls, and how autograd and torch's tracers see them."""
