"""Decides which tokens each step runs, and which KV cache pages each sequence gets. It never imports torch.

Read `scheduler.py` first, and then `prefix_cache_config.py`, which defines the terms that the other modules use.
"""
