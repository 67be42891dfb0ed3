"""The anthropic package."""
