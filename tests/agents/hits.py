"""Checks prefix hits against what the client sent.

Only the request bodies decide which hit is due, and never the server's prompts. A prompt format that rewrites or
moves earlier text therefore fails the check.
"""

import json
import re
from typing import NamedTuple

from rorqual.scheduler.kv_cache_manager import SNAPSHOT_INTERVAL

# A client changes the start of its prompt by changing these fields.
_SETTINGS = ("system", "instructions", "reasoning_effort", "reasoning", "output_config", "response_format", "text")
# These keys differ between requests without changing what a message says.
_VOLATILE_KEYS = ("cache_control", "id")
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:.*")
_REPORTED_HIT = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d+)')
_GENERATION_PROMPT_LEN = 2  # A prompt ends with the assistant's token and a think token.


class Conversation(NamedTuple):
    """A request without the details that cannot matter to a model."""

    head: dict  # The settings, the tools and the leading system messages.
    parts: list  # Each block or item of the other messages, together with its role.


class Turn(NamedTuple):
    num_prompt_tokens: int
    num_cached_tokens: int
    num_due_tokens: int  # The hit must be at least this long.


def check_hits(server):
    """Checks the hit of each conversation that has reached the model, and returns a `Turn` for each."""
    earlier = []
    turns = []
    for exchange in server.exchanges:
        if exchange.prompt is None or "prompt" in exchange.body:
            continue
        # A chat stream reports its usage only if the client asks for it.
        reported_hits = _REPORTED_HIT.findall(exchange.response)
        if reported_hits:
            assert int(reported_hits[-1]) == exchange.num_cached_tokens

        conversation = _read_conversation(exchange.body)
        turn = _build_turn(server, exchange, conversation, earlier)
        assert turn.num_cached_tokens >= turn.num_due_tokens, f"turn {len(turns)} has lost a hit: {turn}"
        earlier.append((conversation, turn.num_prompt_tokens))
        turns.append(turn)
    return turns


def is_continuation(previous_body, body):
    """Returns whether a request only adds to an earlier one, so that it is due a hit on that one's whole prompt."""
    return _extends(_read_conversation(previous_body), _read_conversation(body))


def _extends(previous, conversation):
    return previous.head == conversation.head and conversation.parts[: len(previous.parts)] == previous.parts


def _build_turn(server, exchange, conversation, earlier):
    num_due_tokens = 0
    for previous, num_previous_tokens in earlier:
        if _extends(previous, conversation):
            num_parts = len(previous.parts)
            next_roles = [role for role, _ in conversation.parts[num_parts : num_parts + 1]]
            # If anything but a reply comes next, the client has put it where the generation prompt was.
            num_replaced_tokens = 0 if next_roles in ([], ["assistant"]) else _GENERATION_PROMPT_LEN
            num_kept_tokens = num_previous_tokens - num_replaced_tokens
            num_due_tokens = max(num_due_tokens, num_kept_tokens - server.prefix_match_unit)
        elif previous.head == conversation.head:
            # The client has rewritten its history, as a compaction does. The hit ends at a snapshot before the change.
            num_kept_tokens = _count_prose_tokens(server.tokenizer, conversation.head)
            num_due_tokens = max(num_due_tokens, num_kept_tokens - SNAPSHOT_INTERVAL)

    return Turn(len(exchange.prompt_token_ids), exchange.num_cached_tokens, num_due_tokens)


def _read_conversation(body):
    body = json.loads(json.dumps(body), object_hook=_drop_volatile_values)
    head = {name: body.get(name) for name in _SETTINGS}
    head["thinking"] = body.get("thinking", {}).get("type")
    # A deferred tool is no part of the conversation until a message refers to it.
    head["tools"] = [tool for tool in body.get("tools", []) if not tool.get("defer_loading")]
    head["tools_json"] = json.dumps(head["tools"])  # A model sees a tool's JSON, so the order of its keys matters too.

    parts = [part for message in get_messages(body) for part in _split_message(message)]
    head["messages"] = []
    while parts and parts[0][0] in ("system", "developer"):
        head["messages"].append(parts.pop(0))
    return Conversation(head, parts)


def get_messages(body):
    """Returns the messages or items of a request in any API."""
    messages = body.get("messages") or body["input"]
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def _drop_volatile_values(json_object):
    kept = {key: value for key, value in json_object.items() if key not in _VOLATILE_KEYS}
    if isinstance(kept.get("text"), str):
        kept["text"] = _BILLING_HEADER.sub("", kept["text"])
    return kept


def _split_message(message):
    """Returns a (role, value) pair for each block of a message, and one for its other fields, such as tool calls."""
    if "role" not in message:
        is_from_model = message["type"] == "reasoning" or message["type"].endswith("_call")
        return [("assistant" if is_from_model else "user", message)]

    content = message.get("content") or []
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    other_fields = {key: value for key, value in message.items() if key not in ("role", "content", "type")}
    return [(message["role"], value) for value in [other_fields, *blocks] if value]


def _count_prose_tokens(tokenizer, value):
    """Counts the tokens of the texts and descriptions in a JSON value, which any prompt of it must hold."""
    if isinstance(value, list | tuple):
        return sum(_count_prose_tokens(tokenizer, item) for item in value)
    if not isinstance(value, dict):
        return 0
    texts = [value[key] for key in ("text", "description") if isinstance(value.get(key), str)]
    num_tokens = sum(len(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    return num_tokens + _count_prose_tokens(tokenizer, list(value.values()))
