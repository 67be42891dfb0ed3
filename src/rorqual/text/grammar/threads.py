"""The thread pools that work on grammars."""

import threading
from concurrent.futures import ThreadPoolExecutor

_PREFIX = "rorqual-grammar"


class GrammarThreadPool(ThreadPoolExecutor):
    def __init__(self, count: int) -> None:
        super().__init__(count, _PREFIX)

    def close(self) -> None:
        """Cancels the queued jobs, and returns when the threads have ended.

        The garbage collector may close an engine from one of these threads, which could then wait for itself or for a
        lock that it holds. In that case the threads end just after the call.
        """
        in_pool = threading.current_thread().name.startswith(_PREFIX)
        self.shutdown(wait=not in_pool, cancel_futures=True)
