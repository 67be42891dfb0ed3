"""Drafters for speculative decoding: DeepSeek's MTP and DSpark, and n-gram lookup. Each implements `Drafter`."""
