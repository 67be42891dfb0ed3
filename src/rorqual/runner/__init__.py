"""Device state, one step, CUDA graphs and the memory plan."""
