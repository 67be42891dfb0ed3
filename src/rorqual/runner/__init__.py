"""Runs the scheduler's steps on the device: sequence state, the step function, CUDA graphs and the memory plan."""
