"""The openai package."""
