"""The offload package."""
