"""The drafters package."""
