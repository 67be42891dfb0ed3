"""OpenAI's Completions and Chat Completions APIs, and vLLM's tokenization routes."""
