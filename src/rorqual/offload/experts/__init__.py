"""The experts package."""
