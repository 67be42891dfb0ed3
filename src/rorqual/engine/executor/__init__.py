"""Runs one engine on several ranks: rank 0's `Executor` broadcasts each step, and the workers execute it."""
