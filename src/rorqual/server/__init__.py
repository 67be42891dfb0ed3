"""The OpenAI-compatible HTTP server. No torch: the engine runs in a process of its own."""
