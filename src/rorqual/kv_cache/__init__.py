"""The kv_cache package."""
