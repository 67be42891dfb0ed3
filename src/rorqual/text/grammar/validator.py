"""Tries each new grammar in a child process: llguidance overflows its stack on some and takes minutes on others."""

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
from typing import Any

from rorqual.errors import EngineError, RequestError
from rorqual.text.grammar.threads import GrammarThreadPool

MAX_GRAMMAR_BYTES = 1 << 20
MAX_NESTING = 64  # of a schema's objects and arrays
MAX_CPU_S = 5.0
_CHILDREN = 8
_REMEMBERED = 128  # verdicts


class GrammarValidator:
    """Safe to share between threads. Children start on demand, and end with `close`, this object or the process."""

    def __init__(self, vocab_size: int, added: Mapping[int, str], eos: Sequence[int]) -> None:
        setup = json.dumps((vocab_size, [entry for entry in added.items() if entry[0] < vocab_size], eos, MAX_CPU_S))
        children = _Children(setup)
        self._verdict = lru_cache(_REMEMBERED)(children.submit)
        self._close = weakref.finalize(self, children.close)

    def close(self) -> None:
        """Kills the children, busy ones too. A caller that waits for a verdict gets an `EngineError`."""
        self._close()

    def validate(self, form: str, value: Any) -> str:
        """`form` is json, regex, choice or grammar. The message of a `RequestError` lacks its subject."""
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
            size = len(text.encode())
        except (TypeError, ValueError) as error:
            raise RequestError(f"is not valid JSON or Unicode: {error}") from None
        if size > MAX_GRAMMAR_BYTES:
            raise RequestError(f"has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
        try:
            lark, problem = self._verdict(form, text).result()
        except CancelledError:
            raise EngineError("the engine is closed") from None
        except OSError as error:
            self._verdict.cache_clear()
            raise EngineError(f"the process that tries grammars has failed: {error}") from None
        if problem:  # a place in the Lark that was made of another form would mislead
            raise RequestError(problem if form == "grammar" else re.sub(r"at \d+\(\d+\): ", "", problem, count=1))
        return lark


def check_nesting(schema: Any) -> None:
    level = [schema]
    for _ in range(MAX_NESTING):
        members = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        if not (level := [*{id(item): item for item in members if isinstance(item, dict | list | tuple)}.values()]):
            return
    raise RequestError(f"is nested more than {MAX_NESTING} levels deep")


class _Children:
    """The trial processes, and the threads that talk to them."""

    def __init__(self, setup: str) -> None:
        self._setup = setup
        self._threads = GrammarThreadPool(_CHILDREN)
        self._lock = threading.RLock()  # reentrant, since the garbage collector may call `close` at any point
        self._idle: list[subprocess.Popen[str]] = []
        self._busy: set[subprocess.Popen[str]] = set()
        self._closed = False

    def submit(self, form: str, text: str) -> Future[tuple[str, str]]:
        """The result is the Lark, or what is wrong."""
        with self._lock:
            if self._closed:
                raise CancelledError
            return self._threads.submit(self._try, form, text)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._busy:
                child.kill()  # its thread reaps it
            while self._idle:
                _end(self._idle.pop())
        self._threads.close()

    def _try(self, form: str, text: str) -> tuple[str, str]:
        child, lines = self._take()
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            print(*lines, json.dumps((form, text)), sep="\n", file=child.stdin, flush=True)
        answer = child.stdout.readline()
        answered = answer.endswith("\n")
        status = None if answered else child.wait()
        with self._lock:
            self._busy.remove(child)
            if answered and not self._closed:
                self._idle.append(child)
            else:
                _end(child)
        if answered:
            lark, problem = json.loads(answer)
            return lark, problem and f"cannot be enforced: {problem}"
        if self._closed:
            raise CancelledError
        if status == -signal.SIGPROF:
            return "", f"is too costly: it takes over {MAX_CPU_S:g} s to compile"
        if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
            return "", "is too costly: it needs too much memory, or its rules or references lead too deep"
        raise ChildProcessError(f"status {status}")

    def _take(self) -> tuple[subprocess.Popen[str], list[str]]:
        """A live child, now marked busy, and the lines that it needs before a trial."""
        with self._lock:
            if self._closed:
                raise CancelledError
            while self._idle and self._idle[-1].poll() is not None:
                _end(self._idle.pop())
            child, lines = (self._idle.pop(), []) if self._idle else (_start(), [self._setup])
            self._busy.add(child)
            return child, lines


def _start() -> subprocess.Popen[str]:
    """In a group of its own, which Ctrl-C does not reach. It yields the cores to the engine."""
    command, pipe = [sys.executable, "-P", "-m", "rorqual.text.grammar.matcher"], subprocess.PIPE
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, process_group=0)
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, child.pid, 10)
    return child


def _end(child: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), child:
        child.kill()
