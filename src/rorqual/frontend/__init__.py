"""The frontend package."""
