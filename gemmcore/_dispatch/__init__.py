"""From a spec to a launch: routes, building kernels, and the first-use check."""
