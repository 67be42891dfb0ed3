"""When conversations arrive, and how each is played against the server."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rorqual.bench.vocabulary import Vocabulary
from rorqual.bench.workloads import Conversation
from rorqual.client.http import Client
from rorqual.client.stream import RequestResult
from rorqual.errors import BenchError

_HOPELESS_AFTER = 8  # failed conversations, with no success and nothing in flight


def compute_ramp_up_rates(strategy: str, start: float, end: float, count: int) -> np.ndarray:
    """The rate at each arrival."""
    return np.linspace(start, end, count) if strategy == "linear" else np.geomspace(start, end, count)


def sample_arrival_times(rates: np.ndarray, burstiness: float, seed: int) -> list[float]:
    """Gamma-distributed gaps. A steady rate is met exactly over the whole run, whatever the seed."""
    gaps = 1 / rates
    if math.isfinite(burstiness):
        drawn = gaps * np.random.default_rng(seed).gamma(burstiness, 1 / burstiness, len(gaps))
        gaps = drawn * (gaps.sum() / drawn.sum()) if drawn.sum() and rates[0] == rates[-1] else drawn
    return list(np.cumsum(gaps).tolist())


@dataclass
class LoadGenerator:
    client: Client
    vocabulary: Vocabulary
    body: dict[str, Any]  # added to every request; None removes a field
    max_concurrency: int | None
    turn_pause_s: float

    async def run(
        self,
        conversations: Sequence[Conversation],
        arrivals: Sequence[float],
        outcomes: list[list[RequestResult]],
        advance: Callable[[int], None],
    ) -> None:
        """Adds a list to `outcomes` for each conversation as it goes, so that cancelling it loses nothing finished."""
        slots = asyncio.Semaphore(self.max_concurrency or len(conversations))
        tasks: list[asyncio.Task[None]] = []
        failures, succeeded = 0, False

        async def converse(conversation: Conversation, own: list[RequestResult], arrival: float) -> None:
            nonlocal failures, succeeded
            async with slots:
                await self._converse(conversation, own, arrival, advance)
            failures += bool(own[0].error)
            succeeded |= not own[0].error

        start = time.perf_counter()
        try:
            for conversation, arrival in zip(conversations, arrivals, strict=True):
                if (wait := start + arrival - time.perf_counter()) > 0:
                    await asyncio.sleep(wait)
                if len(tasks) == failures >= _HOPELESS_AFTER:
                    break
                outcomes.append([])
                tasks.append(asyncio.create_task(converse(conversation, outcomes[-1], time.perf_counter())))
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if not succeeded:
            raise BenchError(
                f"all {failures} requests sent to {self.client.address.url} failed: {outcomes[0][0].error}"
            )

    async def _converse(
        self, conversation: Conversation, outcomes: list[RequestResult], arrival: float, advance: Callable[[int], None]
    ) -> None:
        chat, ids = self.client.address.chat, isinstance(conversation[0].prompt, list)
        history: Any = [] if chat or ids else ""
        length = 0
        for turn in conversation:
            if outcomes and not outcomes[-1].error:
                await asyncio.sleep(self.turn_pause_s)
            history += [{"role": "user", "content": turn.prompt}] if chat else turn.prompt
            body = {"messages": history, "max_completion_tokens": turn.output_len} if chat else {"prompt": history}
            body |= {"max_tokens": turn.output_len, "stream": True, "stream_options": {"include_usage": True}}
            body |= self.body | ({"return_token_ids": True} if ids and len(conversation) > 1 else {})
            if outcomes and outcomes[-1].error:
                outcome = RequestResult(error="not sent, because an earlier turn failed")
            elif outcomes and ids and not outcomes[-1].token_ids:
                outcome = RequestResult(error="the server returns no token ids to continue from: pass --tokenizer")
            else:
                outcome = await self.client.complete({key: value for key, value in body.items() if value is not None})
            outcome.queue_time = 0.0 if outcomes else outcome.start - arrival
            outcome.input_len = outcome.usage.prompt_tokens or length + turn.prompt_len
            outcome.output_len = 0 if outcome.error else self._output_len(outcome)
            outcomes.append(outcome)
            advance(1)
            length = outcome.input_len + outcome.output_len
            reply = outcome.token_ids if ids else outcome.content
            history += [{"role": "assistant", "content": reply}] if chat else reply

    def _output_len(self, outcome: RequestResult) -> int:
        if known := outcome.usage.completion_tokens or len(outcome.token_ids):
            return known
        text = outcome.reasoning + outcome.content
        return (
            self.vocabulary.count_tokens(text, False)
            if self.vocabulary.tokenizer and text
            else len(outcome.token_times)
        )
