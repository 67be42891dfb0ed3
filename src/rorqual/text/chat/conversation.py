"""A conversation in OpenAI's chat format, to which every HTTP API and `LLM.chat` convert their input."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rorqual.errors import RequestError

Json = dict[str, Any]  # This is a JSON object.
Message = Mapping[str, Any]

_THINKING_SWITCHES = ("thinking", "enable_thinking")
# A tool's name may not contain characters that could be confused with the markup around it.
_TOOL_NAME_PATTERN = re.compile(r'[^"<>\x00-\x1f]{1,256}')


@dataclass(frozen=True)
class ToolChoice:
    """A request's `tool_choice` and `parallel_tool_calls`."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # The tools that may be called, or None for all of them.
    parallel: bool = True  # True if one output may hold several calls.


@dataclass(frozen=True)
class Chat:
    """The messages of a chat request, with everything else that affects its prompt.

    The fields hold the caller's data as given. The methods validate what they read, and raise `RequestError`.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: ToolChoice = ToolChoice()
    response_schema: Json | None = None  # The prompt only asks for this JSON schema. A grammar enforces it.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # This is vLLM's `chat_template_kwargs`.
    # These tools may be called, but the prompt's list of tools leaves them out because a message describes them.
    deferred_tools: Sequence[Mapping[str, Any]] = ()

    def normalize_messages(self, separator: str) -> list[Json]:
        """Returns validated copies of the messages.

        In each copy, `content` is one string whose text parts are joined by `separator`, and any reasoning is under
        both `reasoning` and `reasoning_content`.
        """
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise RequestError("messages must be a list with at least one message", "messages")
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=false", "continue_final_message")
        return [_normalize_message(message, separator, f"messages[{i}]") for i, message in enumerate(self.messages)]

    def get_functions(self, message: Message | None = None) -> list[Json]:
        """Returns the function definitions to show to the model: the request's, or those attached to `message`."""
        if message is None:
            functions = _unwrap_functions(self.tools, "tools", "a tool")
        else:
            tools = message.get("tools") or ()
            if message["role"] not in ("system", "developer") and tools:
                raise RequestError("only system and developer messages can have tools", "messages")
            functions = _unwrap_functions(tools, "messages", "a tool")
        return [] if self.tool_choice.mode == "none" else functions

    def get_all_functions(self) -> list[Json]:
        """Returns the request's function definitions, followed by those of every message."""
        functions = self.get_functions()
        for message in self.messages:
            functions += self.get_functions(message)
        return functions

    def get_callable_functions(self) -> list[Json]:
        """Returns every function that the model may call. Deferred tools count only if the prompt lists some tool."""
        functions = self.get_all_functions()
        if not functions:
            return []
        return functions + _unwrap_functions(self.deferred_tools, "tools", "a tool")


def normalize_thinking_kwargs(template_kwargs: Mapping[str, Any]) -> Json:
    """Returns a copy of the template kwargs in which `thinking` and `enable_thinking` agree.

    Four keys can turn thinking on or off: those two, `thinking_mode` and `reasoning_effort`. If any of them is given,
    the copy has both of the first two. A request's kwargs then override the server's defaults, whichever key each uses.
    """
    normalized = {name: value for name, value in template_kwargs.items() if value is not None}
    switches = [normalized[name] for name in _THINKING_SWITCHES if name in normalized]
    if normalized.get("thinking_mode") in ("chat", "thinking"):
        switches.append(normalized["thinking_mode"] == "thinking")

    if normalized.get("reasoning_effort") == "none":
        del normalized["reasoning_effort"]
        switches = [False]
    elif "reasoning_effort" in normalized and not switches:
        switches = [True]

    # A value that is not a boolean is left for the chat format to refuse or interpret.
    if switches and all(isinstance(switch, bool) for switch in switches):
        normalized |= dict.fromkeys(_THINKING_SWITCHES, any(switches))
    return normalized


def parse_call_arguments(tool_call: Mapping[str, Any]) -> Json:
    """Returns the arguments of a past tool call. Anything but a JSON object becomes one argument named `arguments`."""
    raw_arguments = tool_call["function"].get("arguments") or {}
    arguments = raw_arguments
    if isinstance(raw_arguments, str):
        try:
            arguments = json.loads(raw_arguments)
        except (ValueError, RecursionError):
            arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": raw_arguments}


def to_json(value: Any) -> str:
    """Writes JSON as models see it in training: with Python's separators, unsorted keys and unescaped Unicode."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        message = f"a tool or a call in messages is not plain JSON ({type(error).__name__})"
        raise RequestError(message, "messages") from None


def _normalize_message(message: Message, separator: str, label: str) -> Json:
    """Validates and copies one message. `label` names it in errors."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{label} must be an object with a role and content", "messages")
    normalized = {key: value for key, value in message.items() if value is not None}

    if "content" not in normalized and normalized["role"] not in ("assistant", "tool"):
        raise RequestError(f"{label} has no content", "messages")
    normalized["content"] = _join_text_parts(normalized.get("content", ""), separator, label)

    reasoning = normalized.get("reasoning") or normalized.get("reasoning_content")
    if reasoning:
        normalized["reasoning"] = _join_text_parts(reasoning, separator, label)
        normalized["reasoning_content"] = normalized["reasoning"]

    called_functions = _unwrap_functions(normalized.get("tool_calls", ()), "messages", f"a call in {label}")
    if called_functions and normalized["role"] != "assistant":
        raise RequestError(f"{label} has tool_calls, but is not the assistant's", "messages")
    return normalized


def _join_text_parts(content: Any, separator: str, label: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return separator.join(part["text"] for part in content)
    message = f"{label}.content must be a string or text parts: images and other media are not supported"
    raise RequestError(message, "messages")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _unwrap_functions(items: Any, field: str, label: str) -> list[Json]:
    """Returns the `function` object of each item in a list of tools or of tool calls. `label` names an item."""
    shape_message = f'{field}: {label} must be {{"type": "function", "function": {{"name": ...}}}}'
    if not isinstance(items, list | tuple):
        raise RequestError(shape_message, field)

    functions = []
    for item in items:
        function = item.get("function") if isinstance(item, Mapping) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError(shape_message, field)
        if not _TOOL_NAME_PATTERN.fullmatch(function["name"]):
            rule = '1 to 256 characters, and no ", <, > or control character'
            raise RequestError(f"{field}: {label} is named {function['name']!r:.80}, but a name has {rule}", field)
        functions.append(function)
    return functions
