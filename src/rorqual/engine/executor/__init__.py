"""The executor package."""
