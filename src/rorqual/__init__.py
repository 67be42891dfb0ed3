"""A serving engine for DeepSeek V4, V4.1 and Llama-family models.

`LLM` generates text in the calling process, and `rorqual.errors` holds the errors that it raises.
"""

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

# Each name is imported from its module in `frontend` on first use, because `LLM` imports torch, which the command line
# and the HTTP process do not need.
_MODULE_BY_NAME = {
    "LLM": "llm",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'rorqual' has no attribute {name!r}")
    return getattr(import_module(f"rorqual.frontend.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
