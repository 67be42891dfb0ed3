"""The page layout of the KV cache, and its tensors on the device. Only the `cache` module imports torch."""
