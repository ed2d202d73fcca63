"""What a backend needs besides the names of `gemmcore` itself."""
