"""A serving engine for DeepSeek V4."""
