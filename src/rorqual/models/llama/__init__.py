"""Llama, and Mistral and Qwen2, which differ from it by a window and by biases."""

from rorqual.models.llama.architecture import Llama

__all__ = ["Llama"]
