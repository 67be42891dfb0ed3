"""The layer above the engine core: `LLM`, the server's async client, and the input and output processing they share."""
