"""A conversation, in the one form that every route and `LLM.chat` bring it to: OpenAI's."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rorqual.errors import RequestError

Json = dict[str, Any]
Message = Mapping[str, Any]

_THINKING_SWITCHES = "thinking", "enable_thinking"
_TOOL_NAME = re.compile(r'[^"<>\x00-\x1f]{1,256}')  # anything else could not be told from the markup around it


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # the tools that may be called; None is all
    parallel: bool = True


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Message] = ()
    tool_choice: ToolChoice = ToolChoice()
    response_schema: Json | None = None  # only asked for in the prompt: a grammar enforces it
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # vLLM's chat_template_kwargs
    deferred_tools: Sequence[Message] = ()  # tools that can be called, but that only the messages describe

    def normalize_messages(self, separator: str) -> list[Json]:
        """Checked copies of the messages. Content is one string, and reasoning is under both of its names."""
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise RequestError("messages must be a list with at least one message", "messages")
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=false", "continue_final_message")
        return [_normalize_message(message, separator, f"messages[{n}]") for n, message in enumerate(self.messages)]

    def get_functions(self, message: Message | None = None) -> list[Json]:
        """The definitions that the model is shown: the request's, or those that one message brings."""
        tools, where = (self.tools, "tools") if message is None else (message.get("tools") or (), "messages")
        if message is not None and message["role"] not in ("system", "developer") and tools:
            raise RequestError("only system and developer messages can have tools", "messages")
        functions = _unwrap_functions(tools, where, "a tool")
        return [] if self.tool_choice.mode == "none" else functions

    def get_all_functions(self) -> list[Json]:
        return self.get_functions() + [
            function for message in self.messages for function in self.get_functions(message)
        ]

    def get_callable_functions(self) -> list[Json]:
        listed = self.get_all_functions()
        return listed and listed + _unwrap_functions(self.deferred_tools, "tools", "a tool")


def normalize_thinking_kwargs(variables: Mapping[str, Any]) -> Json:
    """Whichever way thinking is switched, the result says it under both names. It can then override a default."""
    settled = {name: value for name, value in variables.items() if value is not None}
    switches = [settled[name] for name in _THINKING_SWITCHES if name in settled]
    if settled.get("thinking_mode") in ("chat", "thinking"):
        switches.append(settled["thinking_mode"] == "thinking")
    if settled.get("reasoning_effort") == "none":
        del settled["reasoning_effort"]
        switches = [False]
    elif "reasoning_effort" in settled and not switches:
        switches = [True]
    if switches and all(isinstance(switch, bool) for switch in switches):
        settled |= dict.fromkeys(_THINKING_SWITCHES, any(switches))
    return settled


def parse_call_arguments(call: Message) -> Json:
    """Of a past call. What is not a JSON object becomes one argument named `arguments`."""
    given = parsed = call["function"].get("arguments") or {}
    if isinstance(given, str):
        try:
            parsed = json.loads(given)
        except (ValueError, RecursionError):
            parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": given}


def to_json(value: Any) -> str:
    """As models see JSON in training: Python's separators, keys in their order, and no needless escapes."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"a tool or a call in messages is not plain JSON ({type(error).__name__})", "messages"
        ) from None


def _normalize_message(message: Message, separator: str, where: str) -> Json:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role and content", "messages")
    turn = {key: value for key, value in message.items() if value is not None}
    if "content" not in turn and turn["role"] not in ("assistant", "tool"):
        raise RequestError(f"{where} has no content", "messages")
    turn["content"] = _join_text_parts(turn.get("content", ""), separator, where)
    if reasoning := turn.get("reasoning") or turn.get("reasoning_content"):
        turn["reasoning"] = turn["reasoning_content"] = _join_text_parts(reasoning, separator, where)
    if _unwrap_functions(turn.get("tool_calls", ()), "messages", f"a call in {where}") and turn["role"] != "assistant":
        raise RequestError(f"{where} has tool_calls, but is not the assistant's", "messages")
    return turn


def _join_text_parts(content: Any, separator: str, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return separator.join(part["text"] for part in content)
    raise RequestError(
        f"{where}.content must be a string or text parts: images and other media are not supported", "messages"
    )


def _unwrap_functions(items: Any, field: str, what: str) -> list[Json]:
    """Tools and calls have the same wrapping."""
    listed = items if isinstance(items, list | tuple) else [None]
    functions: list[Any] = [item.get("function") if isinstance(item, Mapping) else None for item in listed]
    for function in functions:
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError(f'{field}: {what} must be {{"type": "function", "function": {{"name": ...}}}}', field)
        if not _TOOL_NAME.fullmatch(function["name"]):
            rule = '1 to 256 characters, and no ", <, > or control character'
            raise RequestError(f"{field}: {what} is named {function['name']!r:.80}, but a name has {rule}", field)
    return functions
