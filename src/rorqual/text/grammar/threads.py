"""A thread pool for grammar work that can be closed from any thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

_THREAD_NAME_PREFIX = "rorqual-grammar"


class GrammarThreadPool(ThreadPoolExecutor):
    """A `ThreadPoolExecutor` whose `close` is safe to call from the threads of any such pool."""

    def __init__(self, num_threads: int) -> None:
        super().__init__(num_threads, _THREAD_NAME_PREFIX)

    def close(self) -> None:
        """Cancels the queued jobs, and returns when the threads have ended.

        The garbage collector may close an engine from one of these threads, which could then wait for itself or for a
        lock that it holds. In that case this does not wait, and the threads end just after the call.
        """
        is_pool_thread = threading.current_thread().name.startswith(_THREAD_NAME_PREFIX)
        self.shutdown(wait=not is_pool_thread, cancel_futures=True)
