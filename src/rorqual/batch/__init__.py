"""The batch package."""
