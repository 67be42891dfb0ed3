"""A conversation in OpenAI's chat format, to which every HTTP API and `LLM.chat` convert their input."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rorqual.errors import RequestError
from rorqual.text.chat import media

Json = dict[str, Any]  # This is a JSON object.
Message = Mapping[str, Any]

# V4.1 joins a namespace and a tool's name with the first of these, and every other model with the second.
NAMESPACE_SEPARATORS = ("::", "__")
SYSTEM_ROLES = ("system", "developer")
# Where a format has no place for a later system message, it becomes user text between these two.
REMINDER_START = "<system-reminder>\n"
REMINDER_END = "\n</system-reminder>"

_THINKING_SWITCHES = ("thinking", "enable_thinking")
# A tool's name may not contain characters that could be confused with the markup around it.
_MARKUP_CHARS = r'"<>\x00-\x1f'
_TOOL_NAME_PATTERN = re.compile(f"[^{_MARKUP_CHARS}]{{1,256}}")
_MARKUP_CHAR_PATTERN = re.compile(f"[{_MARKUP_CHARS}]")
# Claude Code adds this line to its system prompt. It changes with every request, so it would prevent all prefix hits.
_BILLING_HEADER_PATTERN = re.compile(r"^x-anthropic-billing-header:.*\n?", re.IGNORECASE | re.MULTILINE)
_SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class AddedTools:
    """A part of a message's content that brings tools, such as those that a tool search has found.

    The prompt describes them at this point of the conversation. Listing them at its start would lose the cached prefix.
    """

    tools: Sequence[Mapping[str, Any]]
    text: str = ""  # This takes the part's place if the definitions are written elsewhere.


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
    json_object: bool = False  # True if the prompt should ask for a JSON object without giving a schema.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # This is vLLM's `chat_template_kwargs`.
    # These tools may be called, but the prompt's list of tools leaves them out because a message describes them.
    deferred_tools: Sequence[Mapping[str, Any]] = ()

    def check_messages(self) -> None:
        """Checks the outline of the messages. This must come before any method that reads their tools."""
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise RequestError("messages must be a list with at least one message", "messages")
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=false", "continue_final_message")
        for i, message in enumerate(self.messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise RequestError(f"messages[{i}] must be an object with a role and content", "messages")

    def normalize_messages(self, separator: str, inline_added_tools: bool = True) -> list[Json]:
        """Returns validated copies of the messages.

        In each copy, `content` is one string whose parts are joined by `separator`, and any reasoning is under both
        `reasoning` and `reasoning_content`. The definitions that `AddedTools` parts bring are part of that string if
        `inline_added_tools` is set, and are otherwise listed under `added_functions`. Each definition appears once.
        """
        self.check_messages()
        normalizer = _MessageNormalizer(separator, inline_added_tools, shows_tools=self.tool_choice.mode != "none")
        normalized = [normalizer.normalize(message, f"messages[{i}]") for i, message in enumerate(self.messages)]
        _check_new_user_text(self.messages[-1])
        messages = [message for message in normalized if message is not None]
        return messages or [{"role": "system", "content": ""}]

    def get_functions(self, message: Message | None = None) -> list[Json]:
        """Returns the function definitions to show to the model: the request's, or those attached to `message`."""
        if message is None:
            functions = _unwrap_tools(self.tools, "tools")
        else:
            tools = message.get("tools") or ()
            if message["role"] not in SYSTEM_ROLES and tools:
                raise RequestError("only system and developer messages can have tools", "messages")
            functions = _unwrap_tools(tools, "messages")
        return [] if self.tool_choice.mode == "none" else functions

    def get_all_functions(self) -> list[Json]:
        """Returns the request's function definitions, followed by those of every message."""
        functions = self.get_functions()
        for message in self.messages:
            functions += self.get_functions(message)
        return functions

    def get_callable_functions(self) -> list[Json]:
        """Returns every function that the model may call. A later definition replaces an earlier one of its name.

        Deferred tools count only if the prompt describes some tool.
        """
        functions = self.get_all_functions()
        added_functions = list(self._iter_added_functions())
        if not functions and not added_functions:
            return []
        functions += _unwrap_tools(self.deferred_tools, "tools")
        return list({function["name"]: function for function in functions + added_functions}.values())

    def _iter_added_functions(self) -> Iterator[Json]:
        if self.tool_choice.mode == "none":
            return
        for message in self.messages:
            content = message.get("content")
            for part in content if isinstance(content, list) else ():
                if isinstance(part, AddedTools):
                    yield from _unwrap_tools(part.tools, "messages")


def is_valid_tool_name(name: str) -> bool:
    """Returns whether a tool could have this name."""
    return _TOOL_NAME_PATTERN.fullmatch(name) is not None


def qualify_tool_name(namespace: str, name: str, separator: str) -> str:
    """Returns the name under which the model knows a tool. Codex's namespaces may already end in the separator `__`."""
    if not namespace:
        return name
    return namespace.removesuffix(separator) + separator + name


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


def replace_surrogates(text: str) -> str:
    """Replaces each half of a surrogate pair, which no tokenizer can encode, by U+FFFD.

    An agent in JavaScript leaves one wherever it cuts a tool's output inside an emoji, and resends it on every turn.
    """
    return text if text.isascii() else _SURROGATE_PATTERN.sub("\ufffd", text)


class _MessageNormalizer:
    """Validates and copies the messages of one conversation, in order. `Chat.normalize_messages` describes the copy."""

    def __init__(self, separator: str, inline_added_tools: bool, shows_tools: bool) -> None:
        self._separator = separator
        self._inline_added_tools = inline_added_tools
        self._shows_tools = shows_tools
        self._described_functions: dict[str, Json] = {}  # These have been brought by `AddedTools` parts, by name.

    def normalize(self, message: Message, label: str) -> Json | None:
        """Returns the copy, or None for a system message of which nothing is left. `label` names it in errors."""
        normalized = {key: value for key, value in message.items() if value is not None and key != "added_functions"}
        role = normalized["role"]

        if "content" not in normalized and role not in ("assistant", "tool"):
            raise RequestError(f"{label} has no content", "messages")
        parts = _split_content(normalized.get("content", ""), f"{label}.content")
        texts, added_functions = self._convert_parts(parts, is_system_text=role in SYSTEM_ROLES)
        normalized["content"] = self._separator.join(texts)
        if added_functions:
            normalized["added_functions"] = added_functions

        if reasoning := normalized.get("reasoning") or normalized.get("reasoning_content"):
            reasoning_parts = _split_content(reasoning, f"{label}.reasoning")
            normalized["reasoning"] = self._separator.join(part for part in reasoning_parts if isinstance(part, str))
            normalized["reasoning_content"] = normalized["reasoning"]

        if "tool_calls" in normalized:
            normalized["tool_calls"] = _normalize_calls(normalized["tool_calls"], label)
            if normalized["tool_calls"] and role != "assistant":
                raise RequestError(f"{label} has tool_calls, but is not the assistant's", "messages")

        is_emptied = parts and not texts and not added_functions and not normalized.get("tools")
        return None if is_emptied and role in SYSTEM_ROLES else normalized

    def _convert_parts(self, parts: list[str | AddedTools], is_system_text: bool) -> tuple[list[str], list[Json]]:
        """Returns the texts of a message, and the definitions that must follow it."""
        texts = []
        added_functions = []
        for part in parts:
            if isinstance(part, AddedTools):
                functions = self._take_new_functions(part)
                if functions and self._inline_added_tools:
                    texts.append("\n".join(map(to_json, functions)))
                    continue
                added_functions += functions
                if part.text:
                    texts.append(part.text)
            elif is_system_text:
                text, num_headers = _BILLING_HEADER_PATTERN.subn("", part)
                if not num_headers or text.strip():
                    texts.append(text)
            else:
                texts.append(part)
        return texts, added_functions

    def _take_new_functions(self, part: AddedTools) -> list[Json]:
        """Returns the definitions that no earlier part has brought, so that many references cannot inflate a prompt."""
        new_functions = []
        for function in _unwrap_tools(part.tools, "messages"):
            if self._shows_tools and self._described_functions.get(function["name"]) != function:
                new_functions.append(function)
            # Even an equal definition replaces the stored one, so that later references compare quickly, by identity.
            self._described_functions[function["name"]] = function
        return new_functions


def _check_new_user_text(last_message: Message) -> None:
    """Refuses invalid Unicode in what the user has just written. Anywhere else, that would end the conversation."""
    if last_message["role"] != "user":
        return
    for part in _split_content(last_message["content"], "the last message's content")[-1:]:
        if isinstance(part, str) and _SURROGATE_PATTERN.search(part):
            raise RequestError(
                "messages ends with text that holds half of a surrogate pair, which is not valid Unicode", "messages"
            )


def _split_content(content: Any, label: str) -> list[str | AddedTools]:
    """Returns the parts of a message's content, with text in place of text parts and of media."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise RequestError(f"{label} must be a string or a list of parts", "messages")
    return [part if isinstance(part, AddedTools) else _get_part_text(part, label) for part in content]


def _get_part_text(part: Any, label: str) -> str:
    part_type = part.get("type") if isinstance(part, Mapping) else None
    if part_type == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if part_type in media.PART_TYPES:
        return media.get_placeholder(part_type)
    raise RequestError(f'{label} has a part that is neither {{"type": "text", "text": ...}} nor media', "messages")


def _normalize_calls(tool_calls: Any, label: str) -> list[Json]:
    """Returns copies of a message's past calls.

    A client sends back whatever name the model once wrote, so no name is refused. The characters with which a name
    could forge markup are replaced instead.
    """
    functions = _unwrap_functions(tool_calls, "messages", f"a call in {label}")
    return [
        {**call, "function": function | {"name": _MARKUP_CHAR_PATTERN.sub("_", function["name"])}}
        for call, function in zip(tool_calls, functions, strict=True)
    ]


def _unwrap_tools(tools: Any, field: str) -> list[Json]:
    """Returns the function definitions in a list of tools, after checking their names."""
    functions = _unwrap_functions(tools, field, "a tool")
    for function in functions:
        if not is_valid_tool_name(function["name"]):
            rule = '1 to 256 characters, and no ", <, > or control character'
            raise RequestError(f"{field}: a tool is named {function['name']!r:.80}, but a name has {rule}", field)
    return functions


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
        functions.append(function)
    return functions
