"""The layers package."""
