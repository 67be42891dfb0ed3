"""Finds out which histories a chat template accepts and how it writes tool calls, by rendering small test chats.

The source of a template would not tell reliably, because every publisher words the same checks differently.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rorqual.text.chat.conversation import Json, to_json
from rorqual.text.chat.output_parser import ToolFormat
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.hermes import OPEN_TAG, HermesToolFormat
from rorqual.text.tools.llama import PYTHON_TAG, LlamaToolFormat
from rorqual.text.tools.mistral import ARGS, TOOL_CALLS, MistralToolFormat

# This renders messages and function definitions, and returns None if the template refuses them.
TryRender = Callable[[list[Json], list[Json]], str | None]

_SYSTEM = {"role": "system", "content": "probe_system"}
_USER = {"role": "user", "content": "probe_user"}
_ASSISTANT = {"role": "assistant", "content": "probe_assistant"}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_FUNCTIONS = [{"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}]
# The past call names another tool, so that it cannot be confused with the definition in the rendered text.
_CALLED_NAME = "probe_call"
_ARGUMENTS = {"key": "value"}
_SHORT_IDS = ("probe0001", "probe0002")
_LONG_ID = "call_0123456789abcdef"

_BARE_CALL_PATTERN = re.compile(rf'\{{\s*"name":\s*"{_CALLED_NAME}",\s*"(parameters|arguments)"')
# Some templates have Hermes's tags, but put XML between them.
_XML_CALL_PATTERN = re.compile(f"<function={_CALLED_NAME}>|<arg_key>")


@dataclass(frozen=True)
class TemplateTraits:
    """What a template demands of a history. A template that refuses even the simplest chat demands nothing."""

    refuses_system_role: bool = False
    # True unless a system message is written where it stands, wherever that is.
    needs_system_first: bool = False
    needs_developer_as_system: bool = False
    needs_alternating_roles: bool = False
    refuses_empty_reply: bool = False
    needs_complete_definitions: bool = False  # True if a tool must have a description and a list of properties.
    needs_arguments_as_text: bool = False  # True if a call's arguments must be JSON text, rather than an object.
    needs_short_call_ids: bool = False
    needs_single_calls: bool = False
    ignores_past_calls: bool = False


def probe_traits(try_render: TryRender, supports_tools: bool) -> TemplateTraits:
    functions = _FUNCTIONS if supports_tools else []

    def refuses(*messages: Json) -> bool:
        return try_render(list(messages), functions) is None

    if refuses(_USER, _ASSISTANT, _USER):
        return TemplateTraits()

    needs_arguments_as_text = supports_tools and _needs_arguments_as_text(try_render)
    build_tool_turns = partial(_build_tool_turns, arguments_as_text=needs_arguments_as_text)
    one_call = build_tool_turns(_SHORT_IDS[0])
    text_with_call = _render_call(try_render, needs_arguments_as_text) if supports_tools else ""
    accepts_calls = bool(text_with_call)
    return TemplateTraits(
        refuses_system_role=refuses(_SYSTEM, _USER),
        needs_system_first=not _keeps_in_place(_SYSTEM, try_render, functions),
        needs_developer_as_system=not _keeps_in_place(_SYSTEM | {"role": "developer"}, try_render, functions),
        needs_alternating_roles=refuses(_USER, _USER) or (accepts_calls and refuses(_USER, *one_call, _USER)),
        refuses_empty_reply=refuses(_USER, _ASSISTANT | {"content": ""}, _USER),
        needs_complete_definitions=supports_tools and try_render([_USER], [{"name": "probe_tool"}]) is None,
        needs_arguments_as_text=needs_arguments_as_text,
        needs_short_call_ids=accepts_calls and refuses(_USER, *build_tool_turns(_LONG_ID)),
        needs_single_calls=accepts_calls and refuses(_USER, *build_tool_turns(*_SHORT_IDS)),
        ignores_past_calls=accepts_calls and _CALLED_NAME not in text_with_call,
    )


def probe_tool_format(try_render: TryRender, traits: TemplateTraits, source: str, tokenizer: Tokenizer) -> ToolFormat:
    """Returns the format in which a template that reads `tools` writes past calls."""
    text = _render_call(try_render, traits.needs_arguments_as_text)
    if TOOL_CALLS in (text if _CALLED_NAME in text else source):
        return MistralToolFormat(tokenizer, writes_list=ARGS not in source)

    bare_call = _BARE_CALL_PATTERN.search(text)
    if bare_call:
        # The call is bare if it stands where a reply's text would. Any other markup before it is not Llama's.
        before_call = text[: bare_call.start()].rstrip().removesuffix(PYTHON_TAG).rstrip()
        text_with_reply = try_render([_USER, _ASSISTANT], _FUNCTIONS) or ""
        before_reply, _, _ = text_with_reply.partition(_ASSISTANT["content"])
        if _skip_first_turn(before_call) == _skip_first_turn(before_reply.rstrip()):
            return LlamaToolFormat(tokenizer, arguments_key=bare_call[1])

    is_hermes = OPEN_TAG in source and not _XML_CALL_PATTERN.search(text)
    return HermesToolFormat(tokenizer, is_trained=is_hermes, is_instructed=False)


def _needs_arguments_as_text(try_render: TryRender) -> bool:
    """Returns whether the template inserts arguments as they are, so that an object fails or is written as Python."""
    text_with_object = _render_call(try_render, arguments_as_text=False)
    if text_with_object and repr(_ARGUMENTS) not in text_with_object:
        return False
    return to_json(_ARGUMENTS) in _render_call(try_render, arguments_as_text=True)


def _render_call(try_render: TryRender, arguments_as_text: bool) -> str:
    """Renders a test chat with one call and its result, or returns "" if the template refuses it."""
    tool_turns = _build_tool_turns(_SHORT_IDS[0], arguments_as_text=arguments_as_text)
    return try_render([_USER, *tool_turns], _FUNCTIONS) or ""


def _keeps_in_place(message: Json, try_render: TryRender, functions: list[Json]) -> bool:
    """Returns False if the template refuses `message` after the start, leaves it out, or moves it to the front."""
    for messages in ([_USER, message], [_USER, message, _ASSISTANT, _USER], [_USER, _ASSISTANT, message, _USER]):
        if message["content"] not in _skip_first_turn(try_render(list(messages), functions) or ""):
            return False
    return True


def _skip_first_turn(text: str) -> str:
    """Returns what follows the user's first message in a rendered test chat."""
    _, _, remaining_text = text.partition(_USER["content"])
    return remaining_text


def _build_tool_turns(*call_ids: str, arguments_as_text: bool) -> list[Json]:
    """Returns a reply that makes a call for each id, followed by the results."""
    function = {"name": _CALLED_NAME, "arguments": to_json(_ARGUMENTS) if arguments_as_text else _ARGUMENTS}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    results: list[Json] = [{"role": "tool", "tool_call_id": call_id, "content": "probe_result"} for call_id in call_ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
