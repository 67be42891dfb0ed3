"""Measures prefix cache reuse and scheduling time, with a model's real cache layout. Only the scheduler runs."""

import argparse
from pathlib import Path
from statistics import mean, median

from benchmarks.dry_engine import REPLY_TOKEN_ID, DryEngine
from benchmarks.results import Results

GIB = 1 << 30
H200_CACHE_BYTES = int(4.4 * GIB)  # The memory that V4-Flash's weights leave for the KV cache on one H200.
LARGE_CACHE_BYTES = 8 * GIB

DOCUMENT_LEN = 100_000
QUESTION_LEN = 50
TINY_PROMPT_LEN = 40
SHORT_REPLY_LEN = 32
NUM_TIMED_RUNS = 3

NUM_AGENTS = 12
AGENT_FIRST_PROMPT_LEN = 20_000
AGENT_REPLY_LEN = 100
# The agents' cache is sized in tokens, so that their conversations outgrow it in the same round with every model.
AGENT_CACHE_TOKENS = 1_340_000
MAX_TOKEN_FILL = 1.3  # The agents stop when their conversations have this many times the tokens that the cache holds.
# A turn counts as a full hit if it hits this fraction of the tokens that it shares with the previous turn.
FULL_HIT_FRACTION = 0.98


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder that holds the model's config.json")
    parser.add_argument(
        "--tiny-requests", type=int, default=100_000, help="the maximum number of tiny requests sent after a document"
    )


def run(args: argparse.Namespace, results: Results) -> None:
    num_survived = count_tiny_requests_survived(DryEngine(args.folder, H200_CACHE_BYTES), args.tiny_requests)
    results.add(cache_gib=H200_CACHE_BYTES / GIB, document_len=DOCUMENT_LEN, tiny_requests_survived=num_survived)

    reusable_fraction = measure_reusable_fraction(DryEngine(args.folder, LARGE_CACHE_BYTES))
    results.add(cache_gib=LARGE_CACHE_BYTES / GIB, document_len=DOCUMENT_LEN, reusable_fraction=reusable_fraction)

    for num_waiting in (0, 250):
        times_s = [
            measure_schedule_time_s(DryEngine(args.folder, H200_CACHE_BYTES), num_waiting)
            for _ in range(NUM_TIMED_RUNS)
        ]
        results.add(num_waiting=num_waiting, schedule_ms=median(times_s) * 1e3)

    measure_agent_hits(args.folder, results)


def count_tiny_requests_survived(engine: DryEngine, max_requests: int) -> int:
    """Returns the number of tiny requests after which a document is still cached, to within 5%."""
    document = engine.unique_tokens(DOCUMENT_LEN)
    engine.run_request(document, SHORT_REPLY_LEN)

    num_survived = 0
    while num_survived < max_requests:
        # Looking the document up is slow, so it is done only when the count has grown by 5%.
        num_requests = max(num_survived // 20, 1)
        num_requests = min(num_requests, max_requests - num_survived)
        for _ in range(num_requests):
            engine.run_request(engine.unique_tokens(TINY_PROMPT_LEN), SHORT_REPLY_LEN)
        if not engine.is_cached(document):
            break
        num_survived += num_requests
    return num_survived


def measure_reusable_fraction(engine: DryEngine) -> float:
    """Sends more documents than fit, and returns the fraction of the capacity that holds fully cached documents."""
    num_documents = engine.capacity_tokens // DOCUMENT_LEN + 3
    documents = [engine.unique_tokens(DOCUMENT_LEN) for _ in range(num_documents)]
    for document in documents:
        engine.run_request(document, SHORT_REPLY_LEN)

    num_cached_documents = sum(engine.is_cached(document) for document in documents)
    return num_cached_documents * DOCUMENT_LEN / engine.capacity_tokens


def measure_schedule_time_s(engine: DryEngine, num_waiting: int) -> float:
    """Returns the mean time to schedule a step, while one request prefills a document that the others wait to reuse."""
    document = engine.unique_tokens(DOCUMENT_LEN)
    first_seq_id = engine.add(document + engine.unique_tokens(QUESTION_LEN))
    for _ in range(num_waiting):
        engine.add(document + engine.unique_tokens(QUESTION_LEN))

    while engine.scheduler.sequences[first_seq_id].num_scheduled_tokens < DOCUMENT_LEN:
        engine.step()
    return mean(engine.schedule_times_s)


def measure_agent_hits(folder: Path, results: Results) -> None:
    """Grows the agents' conversations until they overflow the cache, and adds a row for each round of turns.

    `token_fill` is the conversations' tokens as a fraction of the capacity. `page_fill` is the fraction of the pages
    that the conversations need, with their replies and two snapshots each.
    """
    layout = DryEngine(folder, GIB).layout
    engine = DryEngine(folder, AGENT_CACHE_TOKENS // layout.block_size * layout.page_bytes)
    conversations = [engine.unique_tokens(AGENT_FIRST_PROMPT_LEN) for _ in range(NUM_AGENTS)]
    run_agent_round(engine, conversations)

    while True:
        lengths = [len(conversation) for conversation in conversations]
        token_fill = sum(lengths) / engine.capacity_tokens
        if token_fill >= MAX_TOKEN_FILL:
            return

        # `num_pages_for` includes one set of rings, which becomes the first snapshot.
        num_pages = sum(layout.num_pages_for(length + AGENT_REPLY_LEN) + layout.num_ring_pages for length in lengths)
        hit_fractions = run_agent_round(engine, conversations)
        results.add(
            num_agents=NUM_AGENTS,
            token_fill=token_fill,
            page_fill=num_pages / engine.num_pages,
            mean_hit_fraction=mean(hit_fractions),
            num_full_hits=sum(fraction >= FULL_HIT_FRACTION for fraction in hit_fractions),
        )


def run_agent_round(
    engine: DryEngine,
    conversations: list[list[int]],
    reply_len: int = AGENT_REPLY_LEN,
    tokens_per_turn: int = 2500,
    keeps_reply: bool = True,
) -> list[float]:
    """Runs one turn of each conversation, and extends the conversation in place by `tokens_per_turn` tokens.

    The added tokens start with the reply if `keeps_reply` is set. Returns the length of each turn's prefix hit, as a
    fraction of the tokens that its prompt shares with the previous turn.
    """
    kept_reply_len = reply_len if keeps_reply else 0
    new_input_len = tokens_per_turn - kept_reply_len

    hit_fractions = []
    for conversation in conversations:
        shared_len = len(conversation) - new_input_len
        hit_len = engine.run_request(conversation, reply_len)
        hit_fractions.append(hit_len / shared_len)
        conversation.extend([REPLY_TOKEN_ID] * kept_reply_len)
        conversation.extend(engine.unique_tokens(new_input_len))
    return hit_fractions
