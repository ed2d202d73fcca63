"""The built-in backends. Each is an ordinary plugin, and importing one touches no GPU."""
