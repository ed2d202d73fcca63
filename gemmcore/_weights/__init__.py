"""Making weights: quantising, preparing, loading and saving them."""
