"""A load test of any OpenAI-compatible server. It needs no torch."""
