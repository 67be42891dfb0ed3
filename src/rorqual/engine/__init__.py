"""The step loop, and the two ways to drive it: `LLM` and a worker process."""
