"""Keeps data that does not fit in GPU memory on the host, and moves it to the GPU when a step needs it."""
