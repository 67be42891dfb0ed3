"""The load test behind `rorqual bench serve`. It works with any OpenAI-compatible server, and imports no torch."""
