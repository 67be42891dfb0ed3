"""Rewrites a history into one that a chat template accepts.

No step changes an earlier turn when a later one is added, so the prefix cache keeps hitting.
"""

import hashlib
import re
import string
from itertools import groupby, takewhile

from rorqual.text.chat.conversation import REMINDER_END, REMINDER_START, Json, to_json
from rorqual.text.chat.template_traits import TemplateTraits

_SHORT_ID_LEN = 9
_SHORT_ID_PATTERN = re.compile(f"[a-zA-Z0-9]{{{_SHORT_ID_LEN}}}")
_SHORT_ID_ALPHABET = string.ascii_letters + string.digits
# One of these fills in for a missing turn, such as the assistant's between a tool's result and the user's next message.
_FILLER_TEXTS = {"user": "Continue.", "assistant": "OK."}


def adapt_history(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    """Returns normalized messages in the form that the template demands. It modifies the dicts in `messages`."""
    if traits.refuses_empty_reply:
        messages = [message for message in messages[:-1] if not _is_empty_reply(message)] + messages[-1:]
    if traits.needs_system_first or traits.refuses_system_role:
        messages = _convert_system_messages(messages, keeps_first=not traits.refuses_system_role)
    if traits.needs_single_calls:
        messages = _split_parallel_calls(messages)
    if traits.needs_alternating_roles:
        messages = _alternate_roles(messages)
    if traits.needs_short_call_ids:
        _shorten_call_ids(messages)
    if traits.needs_arguments_as_text:
        _write_arguments_as_text(messages)
    return messages


def complete_definition(function: Json) -> Json:
    """Returns a tool's definition with empty values for the optional keys that it lacks."""
    parameters = function.get("parameters") or {"type": "object"}
    if isinstance(parameters, dict):
        parameters = parameters | {"properties": parameters.get("properties") or {}}
    return function | {"description": function.get("description") or "", "parameters": parameters}


def _is_empty_reply(message: Json) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _convert_system_messages(messages: list[Json], keeps_first: bool) -> list[Json]:
    """Joins the system messages at the start if `keeps_first`. Any other becomes a part of the user's turn."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages)) if keeps_first else []
    converted = [_join_messages(leading)] if leading else []

    for is_input, group in groupby(messages[len(leading) :], lambda message: message["role"] in ("user", "system")):
        run = list(group)
        if not is_input or all(message["role"] == "user" for message in run):
            converted += run
            continue
        for message in run:
            if message["role"] == "system" and message["content"]:
                message["content"] = REMINDER_START + message["content"] + REMINDER_END
        converted.append(_join_messages(run) | {"role": "user"})
    return converted


def _split_parallel_calls(messages: list[Json]) -> list[Json]:
    """Gives each call a message of its own, which its result follows. The last call takes any result left over."""
    split: list[Json] = []
    waiting_calls: list[Json] = []  # The latest reply's calls, each as a message, until their results are known.
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            split += _interleave_results(waiting_calls, list(group))
            waiting_calls = []
            continue
        for message in group:
            split += waiting_calls
            first_call, *other_calls = message.get("tool_calls", [None])
            if not other_calls:
                split.append(message)
                waiting_calls = []
                continue
            waiting_calls = [message | {"tool_calls": [first_call]}]
            waiting_calls += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in other_calls]
    return split + waiting_calls


def _interleave_results(call_messages: list[Json], results: list[Json]) -> list[Json]:
    results_by_id: dict[str, list[Json]] = {}
    for result in reversed(results):
        results_by_id.setdefault(str(result.get("tool_call_id")), []).append(result)

    interleaved = []
    for message in call_messages:
        [call] = message["tool_calls"]
        interleaved.append(message)
        if matching_results := results_by_id.get(str(call.get("id"))):
            interleaved.append(matching_results.pop())
    placed = set(map(id, interleaved))
    return interleaved + [result for result in results if id(result) not in placed]


def _alternate_roles(messages: list[Json]) -> list[Json]:
    """Makes the user's messages and the assistant's text replies alternate. Calls and results take no turn."""
    alternating: list[Json] = []
    expected_role = "user"
    for (role, has_calls), group in groupby(messages, lambda message: (message["role"], "tool_calls" in message)):
        if has_calls or role not in _FILLER_TEXTS:
            alternating += group
            continue
        if role != expected_role:
            alternating.append({"role": expected_role, "content": _FILLER_TEXTS[expected_role]})
        alternating.append(_join_messages(list(group)))
        expected_role = "assistant" if role == "user" else "user"
    return alternating


def _join_messages(messages: list[Json]) -> Json:
    return messages[-1] | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}


def _write_arguments_as_text(messages: list[Json]) -> None:
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = to_json(call["function"]["arguments"])


def _shorten_call_ids(messages: list[Json]) -> None:
    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = _shorten_id(str(message.get("tool_call_id")))
        for call in message.get("tool_calls", ()):
            call["id"] = _shorten_id(str(call.get("id")))


def _shorten_id(call_id: str) -> str:
    """Returns nine letters or digits that depend only on the whole id, so a call and its result stay paired."""
    if _SHORT_ID_PATTERN.fullmatch(call_id):
        return call_id
    digest = hashlib.sha256(call_id.encode(errors="surrogatepass")).digest()
    return "".join(_SHORT_ID_ALPHABET[byte % len(_SHORT_ID_ALPHABET)] for byte in digest[:_SHORT_ID_LEN])
