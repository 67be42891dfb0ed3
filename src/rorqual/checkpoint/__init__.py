"""Finds, checks and reads checkpoints, and generates random weights in their formats."""
