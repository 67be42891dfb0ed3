"""Gluon kernels for Hopper alone. Each has a portable sibling in the module of the same name above."""
