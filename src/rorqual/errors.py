"""The errors that rorqual raises for failures that a user can fix, and helpers that word such failures.

Every message is one line that names the cause.
"""

import errno
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Self

GENERAL_OOM_ADVICE = "lower kv_cache_memory_bytes, max_num_batched_tokens or max_num_seqs"

# torch, Triton and NCCL report most failed allocations as a plain RuntimeError, so only the message identifies them.
_HOST_OOM_PATTERN = re.compile(r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory")
_GPU_OOM_PATTERN = re.compile(r"(?i:cuda).*out of memory|CUDA_ERROR_OUT_OF_MEMORY|CU\w+_STATUS_ALLOC_FAILED")
# The dynamic loader reports a refused mapping like this. Without a memory ulimit, the usual cause is a noexec mount.
_FAILED_MAPPING_PATTERN = re.compile(r"failed to map segment from shared object|cannot map zero-fill pages")
_MEMORY_ULIMITS = {"-d": resource.RLIMIT_DATA, "-v": resource.RLIMIT_AS}
_MAX_SUMMARY_LEN = 400


class RorqualError(Exception):
    """The base class of rorqual's errors. The command line prints such an error without a traceback."""


class ConfigError(RorqualError, ValueError):
    """An engine option is invalid, or does not suit the model or the machine."""


class CheckpointError(RorqualError, ValueError):
    """The model's files are missing, damaged or of an unsupported kind."""


class RequestError(RorqualError, ValueError):
    """One request is invalid. The engine and all other requests are unaffected.

    Attributes:
        field: The name of the invalid argument or request field, such as "prompt" or "top_p", if it is known.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(RequestError):
    """A prompt does not fit in the context, or leaves no room for the output that the request asks for.

    The message starts with OpenAI's words, by which LiteLLM and opencode recognize this error.

    Attributes:
        reason: The end of the message, such as "the prompt has 5004 tokens".
        num_tokens: The request needs at least this many tokens, which is more than `max_model_len`.
        max_model_len: The length of the context.
    """

    def __init__(self, reason: str, field: str | None, num_tokens: int, max_model_len: int) -> None:
        limit = f"This model's maximum context length is {max_model_len} tokens, output included"
        super().__init__(f"{limit}, but {reason}", field)
        self.reason = reason
        self.num_tokens = num_tokens
        self.max_model_len = max_model_len

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        # By default, a copy of an exception is built from its message alone.
        return type(self), (self.reason, self.field, self.num_tokens, self.max_model_len)


class BenchError(RorqualError, ValueError):
    """A benchmark's case, file or flag is invalid."""


class BusyError(RorqualError, RuntimeError):
    """The server's queue is full. The same request may succeed later."""


class EngineError(RorqualError, RuntimeError):
    """The engine is closed or has died."""


class OutOfMemoryError(ConfigError, EngineError):
    """An allocation failed on the host or the GPU, during start-up or later.

    The message says what the memory was for, and which option reduces it.
    """


def summarize_error(error: BaseException) -> str:
    """Returns another library's error message as one short line, to be quoted in one of rorqual's."""
    line = " ".join(str(error).split())
    return line[:_MAX_SUMMARY_LEN] or type(error).__name__


def describe_error(error: Exception) -> str:
    """Returns a one-line message for any exception. For an unexpected one, it starts with the exception's type."""
    if isinstance(error, RorqualError):
        return str(error)

    oom_message = _detect_oom(error)
    ulimit_advice = format_ulimit_advice()
    during_import = any(frame.f_code.co_name == "<module>" for frame, _ in walk_tb(error.__traceback__))
    if oom_message and during_import:
        return f"{oom_message} while importing libraries, which no setting shrinks: free some{ulimit_advice}"
    if oom_message:
        return f"{oom_message}: {GENERAL_OOM_ADVICE}{ulimit_advice}"

    message = f"{type(error).__name__}: {summarize_error(error)}"
    if during_import and ulimit_advice:
        # An extension module that is refused memory can fail in any way.
        return f"{message}; perhaps out of host memory while importing libraries: free some{ulimit_advice}"
    return message


@contextmanager
def explain_oom(what: str, advice: str) -> Iterator[None]:
    """Turns any library's failure to allocate into an `OutOfMemoryError`. Other errors pass through.

    The message reads "out of ... memory while allocating `what`: `advice`", so `advice` should name the options that
    reduce the allocation, as in "lower max_num_seqs". If such blocks are nested, the innermost one words the error.
    """
    try:
        yield
    except OutOfMemoryError:
        raise
    except Exception as error:
        if oom_message := _detect_oom(error):
            message = f"{oom_message} while allocating {what}: {advice}{format_ulimit_advice()}"
            raise OutOfMemoryError(message) from error
        raise


def format_ulimit_advice() -> str:
    """Returns a clause that advises raising this process's memory ulimits, or an empty string if it has none."""
    clauses = []
    for flag, resource_id in _MEMORY_ULIMITS.items():
        limit_bytes, _ = resource.getrlimit(resource_id)
        if limit_bytes != resource.RLIM_INFINITY:
            clauses.append(f"`ulimit {flag}` from {limit_bytes >> 10}")  # The shell counts in KiB.
    return f", or raise {' and '.join(clauses)}" if clauses else ""


def _detect_oom(error: BaseException | None) -> str | None:
    """Returns a phrase that says which memory ran out, or None if `error` is another kind of failure.

    This follows the chain of exceptions, because cleanup code, such as the end of a graph capture, often fails too.
    """
    seen_ids = set()
    while error is not None and id(error) not in seen_ids:
        seen_ids.add(id(error))
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return "out of host memory"

        # A RorqualError or a ValueError may quote a user's text, which must not be mistaken for an allocator's message.
        if isinstance(error, RuntimeError | OSError | ImportError) and not isinstance(error, RorqualError):
            message = str(error)
            if _HOST_OOM_PATTERN.search(message):
                return "out of host memory"
            if _FAILED_MAPPING_PATTERN.search(message) and format_ulimit_advice():
                return "out of host memory"
            if "can't start new thread" in message:
                return "out of host memory or threads (`ulimit -u`)"
            # torch's error is recognized by its name, because this module must not import torch.
            if type(error).__name__ == "OutOfMemoryError" or _GPU_OOM_PATTERN.search(message):
                return "out of GPU memory"

        error = error.__cause__ or error.__context__
    return None
