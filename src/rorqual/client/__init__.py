"""The HTTP client for OpenAI-compatible servers, and the terminal chat and server checks that are built on it."""
