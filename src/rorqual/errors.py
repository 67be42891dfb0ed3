"""Failures that a user can mend. Each message is one line that names the cause."""

import errno
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

# torch, Triton and NCCL report most failed allocations as a plain RuntimeError, so only the text tells them apart.
_HOST_TEXT = re.compile(r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory")
_GPU_TEXT = re.compile(r"(?i:cuda).*out of memory|CUDA_ERROR_OUT_OF_MEMORY|CU\w+_STATUS_ALLOC_FAILED")
# The dynamic loader words a refused mapping like this. Without a ulimit, the usual cause is a noexec mount.
_LIBRARY_TEXT = re.compile(r"failed to map segment from shared object|cannot map zero-fill pages")
_ULIMITS = {"-d": resource.RLIMIT_DATA, "-v": resource.RLIMIT_AS}
GENERAL_OOM_ADVICE = "lower kv_cache_memory_bytes, max_num_batched_tokens or max_num_seqs"


class RorqualError(Exception):
    """The command line prints these without a traceback."""


class ConfigError(RorqualError, ValueError):
    """An engine option is invalid, or does not suit the model or the machine."""


class CheckpointError(RorqualError, ValueError):
    """The model's files are missing, damaged or of an unsupported kind."""


class RequestError(RorqualError, ValueError):
    """One request is invalid. The engine and all other requests go on."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class BenchError(RorqualError, ValueError):
    """A benchmark's case, file or flag is invalid."""


class BusyError(RorqualError, RuntimeError):
    """The server's queue is full. The same request may succeed later."""


class EngineError(RorqualError, RuntimeError):
    """The engine is closed or has died."""


class OutOfMemoryError(ConfigError, EngineError):
    """An allocation failed on the host or the GPU, during start-up or later."""


def summarize_error(error: BaseException) -> str:
    """Another library's message, fit to quote in one of ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def describe_error(error: Exception) -> str:
    """One line for any failure. An unforeseen one keeps the name of its type."""
    if isinstance(error, RorqualError):
        return str(error)
    shortage = _shortage(error)
    importing = any(frame.f_code.co_name == "<module>" for frame, _ in walk_tb(error.__traceback__))
    if shortage and importing:
        return f"{shortage} while importing libraries, which no setting shrinks: free some{format_ulimit_advice()}"
    if shortage:
        return f"{shortage}: {GENERAL_OOM_ADVICE}{format_ulimit_advice()}"
    line = f"{type(error).__name__}: {summarize_error(error)}"
    if importing and format_ulimit_advice():  # An extension module that is refused memory can fail in any way.
        return f"{line}; perhaps out of host memory while importing libraries: free some{format_ulimit_advice()}"
    return line


@contextmanager
def explain_oom(what: str, remedy: str) -> Iterator[None]:
    """Turns any library's failure to allocate into an `OutOfMemoryError`. Other errors pass through.

    `what` completes "while allocating", and `remedy` names the settings that shrink it, as in "lower max_num_seqs".
    Blocks may nest, and the innermost one words the error.
    """
    try:
        yield
    except OutOfMemoryError:
        raise
    except Exception as error:
        if shortage := _shortage(error):
            raise OutOfMemoryError(f"{shortage} while allocating {what}: {remedy}{format_ulimit_advice()}") from error
        raise


def format_ulimit_advice() -> str:
    """A clause to end a message with if this process has a memory ulimit, and otherwise an empty string."""
    limits = {flag: resource.getrlimit(kind)[0] for flag, kind in _ULIMITS.items()}
    shown = [f"`ulimit {flag}` from {size >> 10}" for flag, size in limits.items() if size != resource.RLIM_INFINITY]
    return f", or raise {' and '.join(shown)}" if shown else ""


def _shortage(error: BaseException | None) -> str | None:
    """Says which memory ran out, or returns None for another kind of failure.

    It follows the chain of exceptions, since clean-up code, such as the end of a graph capture, often fails in turn.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return "out of host memory"
        # Our own messages and a ValueError's may quote a user's text, which must not be taken for an allocator's.
        if isinstance(error, RuntimeError | OSError | ImportError) and not isinstance(error, RorqualError):
            text = str(error)
            if _HOST_TEXT.search(text) or (_LIBRARY_TEXT.search(text) and format_ulimit_advice()):
                return "out of host memory"
            if "can't start new thread" in text:
                return "out of host memory or threads (`ulimit -u`)"
            if type(error).__name__ == "OutOfMemoryError" or _GPU_TEXT.search(text):  # This module has no torch.
                return "out of GPU memory"
        error = error.__cause__ or error.__context__
    return None
