"""Layers that model families share.

A layer is built from a small record of sizes, never from a family's config, and loads its own weights.
"""
