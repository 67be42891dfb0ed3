"""Validates each new grammar in a child process before the engine sees it.

llguidance overflows its stack on some grammars and takes minutes on others, which must not happen in the engine.
`validator_main` is the child's program, and describes the messages.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from rorqual.errors import EngineError, RequestError
from rorqual.text.grammar.threads import GrammarThreadPool

MAX_GRAMMAR_BYTES = 1 << 20
MAX_NESTING = 64  # The maximum depth of the objects and arrays in a JSON schema.
MAX_CPU_S = 5.0  # The CPU time that compiling one grammar may take.

_MAX_PROCESSES = 8
_MAX_CACHED_RESULTS = 128
_NICENESS = 10


class _ValidationResult(NamedTuple):
    """The grammar in Lark, or else the reason why it is invalid. The other field is empty."""

    lark: str = ""
    error_message: str = ""


class GrammarValidator:
    """Converts structured output constraints to Lark, checks that they compile, and caches the results.

    It is thread-safe. Child processes start on demand, and end when the validator is closed or garbage collected, or
    when this process exits.
    """

    def __init__(self, vocab_size: int, added_tokens: Mapping[int, str], eos_token_ids: Sequence[int]) -> None:
        tokens_in_vocab = [(token_id, text) for token_id, text in added_tokens.items() if token_id < vocab_size]
        setup_message = json.dumps((vocab_size, tokens_in_vocab, eos_token_ids, MAX_CPU_S))
        pool = _ProcessPool(setup_message)
        # The cache holds futures, so concurrent requests with the same grammar share one validation.
        self._submit = lru_cache(_MAX_CACHED_RESULTS)(pool.submit)
        self._finalizer = weakref.finalize(self, pool.close)

    def close(self) -> None:
        """Kills the child processes, even busy ones. A thread that is waiting in `validate` gets an `EngineError`."""
        self._finalizer()

    def validate(self, kind: str, value: Any) -> str:
        """Returns the Lark grammar for a constraint whose `kind` is "json", "regex", "choice" or "grammar".

        An invalid constraint raises a `RequestError`. Its message has no subject, as in "is too costly", because the
        caller puts the name of the request's field before it.
        """
        return self._ask_child(kind, value)

    def loosen_tool_schemas(self, schemas: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the schemas of functions' parameters, each without the keywords that cannot be enforced.

        It raises a `RequestError`, as `validate` does, if the schemas exceed the limits on size or cost.
        """
        loosened: list[dict[str, Any]] = json.loads(self._ask_child("tool_schemas", json.dumps(schemas)))
        return loosened

    def _ask_child(self, kind: str, value: Any) -> str:
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
            num_bytes = len(text.encode())
        except (TypeError, ValueError) as error:
            raise RequestError(f"is not valid JSON or Unicode: {error}") from None
        if num_bytes > MAX_GRAMMAR_BYTES:
            raise RequestError(f"has {num_bytes} bytes, and the limit is {MAX_GRAMMAR_BYTES}")

        try:
            lark, error_message = self._submit(kind, text).result()
        except CancelledError:
            raise EngineError("the engine is closed") from None
        except OSError as error:
            # The failure says nothing about the grammar, so it must not stay in the cache.
            self._submit.cache_clear()
            raise EngineError(f"the process that validates grammars has failed: {error}") from None

        if not error_message:
            return lark
        if kind != "grammar":
            # The line and column refer to generated Lark, which the user has never seen.
            error_message = re.sub(r"at \d+\(\d+\): ", "", error_message, count=1)
        raise RequestError(error_message)


def check_nesting(schema: Any) -> None:
    """Raises `RequestError` if the schema is nested more than `MAX_NESTING` levels deep, or contains itself."""
    containers = [schema]
    for _ in range(MAX_NESTING):
        # A container that is referenced several times is kept once, or a level could grow exponentially.
        children_by_id = {}
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            for child in children:
                if isinstance(child, dict | list | tuple):
                    children_by_id[id(child)] = child
        if not children_by_id:
            return
        containers = list(children_by_id.values())
    raise RequestError(f"is nested more than {MAX_NESTING} levels deep")


class _ProcessPool:
    """The validator's child processes, and the threads that exchange messages with them."""

    def __init__(self, setup_message: str) -> None:
        self._setup_message = setup_message
        self._threads = GrammarThreadPool(_MAX_PROCESSES)
        # The lock is reentrant, because the garbage collector may call `close` at any point.
        self._lock = threading.RLock()
        self._idle: list[subprocess.Popen[str]] = []
        self._busy: set[subprocess.Popen[str]] = set()
        self._is_closed = False

    def submit(self, kind: str, text: str) -> Future[_ValidationResult]:
        with self._lock:
            if self._is_closed:
                raise CancelledError
            return self._threads.submit(self._validate, kind, text)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._busy:
                process.kill()  # The thread that is waiting for this process reaps it.
            while self._idle:
                _kill_and_reap(self._idle.pop())
        self._threads.close()

    def _validate(self, kind: str, text: str) -> _ValidationResult:
        """Sends one grammar to a child process, and waits until the process answers or dies."""
        process, is_new = self._acquire_process()
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            if is_new:
                print(self._setup_message, file=process.stdin)
            print(json.dumps((kind, text)), file=process.stdin, flush=True)

        response = process.stdout.readline()
        has_answered = response.endswith("\n")
        exit_status = None if has_answered else process.wait()
        self._release_process(process, is_reusable=has_answered)

        if has_answered:
            lark, cause = json.loads(response)
            return _ValidationResult(error_message=f"cannot be enforced: {cause}") if cause else _ValidationResult(lark)
        if self._is_closed:
            raise CancelledError
        if exit_status == -signal.SIGPROF:
            return _ValidationResult(error_message=f"is too costly: it takes over {MAX_CPU_S:g} s to compile")
        if exit_status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
            cause = "it needs too much memory, or its rules or references lead too deep"
            return _ValidationResult(error_message=f"is too costly: {cause}")
        raise ChildProcessError(f"status {exit_status}")

    def _acquire_process(self) -> tuple[subprocess.Popen[str], bool]:
        """Marks a live process as busy. Returns it, and whether it is new and so needs the setup message."""
        with self._lock:
            if self._is_closed:
                raise CancelledError
            while self._idle and self._idle[-1].poll() is not None:
                _kill_and_reap(self._idle.pop())

            is_new = not self._idle
            process = _start_process() if is_new else self._idle.pop()
            self._busy.add(process)
            return process, is_new

    def _release_process(self, process: subprocess.Popen[str], is_reusable: bool) -> None:
        with self._lock:
            self._busy.remove(process)
            if is_reusable and not self._is_closed:
                self._idle.append(process)
            else:
                _kill_and_reap(process)


def _start_process() -> subprocess.Popen[str]:
    """Starts a child in its own process group, which Ctrl-C does not reach, at a lower priority than the engine."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "rorqual.text.grammar.validator_main"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        process_group=0,
    )
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
    return process


def _kill_and_reap(process: subprocess.Popen[str]) -> None:
    # Leaving the `with` block closes the pipes and waits for the process.
    with suppress(BrokenPipeError), process:
        process.kill()
