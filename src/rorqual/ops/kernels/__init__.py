"""Triton kernels and their launchers. Imported only when an operation first meets a GPU tensor."""
