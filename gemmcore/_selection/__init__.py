"""Which kernel runs: the registry, the choice, tuning files and `explain`."""
