"""The right answers: the float64 oracle, the error bounds and test inputs."""
