"""A serving engine for DeepSeek V4, V4.1 and Llama-family models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rorqual.version import __version__

if TYPE_CHECKING:
    from rorqual.frontend.llm import LLM
    from rorqual.frontend.outputs import CompletionOutput, Logprob, RequestOutput
    from rorqual.frontend.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "__version__",
]

# Imported on first use: `LLM` brings torch, which the command line and the HTTP process do without.
_HOMES = {
    "LLM": "llm",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rorqual' has no attribute {name!r}")
    return getattr(import_module(f"rorqual.frontend.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
