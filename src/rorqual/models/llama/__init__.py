"""The Llama family: Llama itself, Mistral, which adds a sliding window, and Qwen2, which adds biases."""

from rorqual.models.llama.architecture import Llama

__all__ = ["Llama"]
