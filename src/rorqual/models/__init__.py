"""The model families, each in its own folder, with the layers and drafters that they share.

`interface.py` says what the engine needs from a family, and `loader.py` builds a model from a checkpoint.
"""
