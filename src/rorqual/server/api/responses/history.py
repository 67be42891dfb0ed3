"""Converts the input items and the tools of OpenAI's Responses API to those of a `Chat`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from rorqual.errors import RequestError
from rorqual.server.api.base.content import build_text_part, join_text, to_text_parts
from rorqual.server.api.base.reasoning import decode_reasoning
from rorqual.server.api.base.thinking import log_late_effort
from rorqual.server.api.base.withdrawn_tools import build_restoration_notice, build_withdrawal_notice
from rorqual.server.api.responses.items import (
    ENCRYPTED_PLACEHOLDER,
    AddedToolsItem,
    AgentMessageItem,
    BuiltinCallItem,
    BuiltinOutputItem,
    CompactionItem,
    ConfigurationUpdateItem,
    HostedItem,
    InputItem,
    MessageItem,
    ReasoningItem,
    ToolCallItem,
    ToolOutputItem,
    ToolUpdate,
)
from rorqual.server.api.responses.tools import (
    CallableTool,
    FunctionTool,
    ResponsesTool,
    ToolReference,
    iter_callable_tools,
)
from rorqual.text.chat.conversation import AddedTools, Json, qualify_tool_name

# A short reference to a namespace stands for all of its tools. This limit keeps the work linear in the request.
_MAX_EXPANDED_CHARS = 1 << 22


class HistoryConverter:
    """Converts one conversation, and tracks the tools that it adds and withdraws on the way."""

    def __init__(self, separator: str) -> None:
        """`separator` joins a namespace's name to a tool's."""
        self._separator = separator
        # Dicts serve as sets here, because the order of the names reaches the prompt.
        self._offered_names: dict[str, None] = {}
        self._names_by_namespace: dict[str, dict[str, None]] = defaultdict(dict)
        self._num_expanded_chars = 0
        self.withdrawn_names: set[str] = set()

    def add_tools(self, tools: Iterable[ResponsesTool]) -> list[Json]:
        """Makes tools callable from this point on, and returns their `Chat` form."""
        chat_tools = []
        for tool in iter_callable_tools(tools):
            name = tool.get_name(self._separator)
            self._offered_names[name] = None
            self.withdrawn_names.discard(name)
            if tool.namespace:
                self._names_by_namespace[tool.namespace.name][name] = None
            chat_tools.append(tool.to_chat_tool(self._separator))
        return chat_tools

    def resolve_references(self, references: Iterable[ToolReference]) -> list[str]:
        """Returns the names of the tools that the references stand for. Hosted tools have none."""
        names = []
        for reference in references:
            name = reference.get_name(self._separator)
            if reference.type == "namespace":
                names += self._expand_namespace(reference.name)
            elif reference.type in ("function", "custom") or self._is_known(name):
                names.append(name)
        return names

    def convert(self, items: Sequence[InputItem]) -> Iterator[Json]:
        """Yields the chat messages. Consecutive items from the assistant make up a single one."""
        for is_from_assistant, group in groupby(_skip_hosted_items(items), _is_from_assistant):
            if is_from_assistant:
                yield self._build_assistant_message(group)
            else:
                yield from filter(None, map(self._build_input_message, group))

    def _expand_namespace(self, namespace: str) -> list[str]:
        names = list(self._names_by_namespace[namespace])
        self._num_expanded_chars += sum(map(len, names))
        if self._num_expanded_chars > _MAX_EXPANDED_CHARS:
            message = f"references to namespaces stand for more than {_MAX_EXPANDED_CHARS} characters of tools' names"
            raise RequestError(message, "input")
        return names

    def _is_known(self, name: str) -> bool:
        return name in self._offered_names or name in self.withdrawn_names

    def _build_assistant_message(self, items: Iterable[Any]) -> Json:
        texts: list[str] = []
        reasoning_texts: list[str] = []
        tool_calls: list[Json] = []
        for item in items:
            if isinstance(item, MessageItem):
                texts.append(join_text(item.content))
            elif isinstance(item, ReasoningItem):
                reasoning_texts.append(_get_reasoning(item))
            else:
                tool_calls.append(self._convert_call(item))

        message: Json = {"role": "assistant", "content": "\n\n".join(filter(None, texts))}
        if reasoning_texts:
            message["reasoning"] = "\n\n".join(filter(None, reasoning_texts))
        if tool_calls:
            message["tool_calls"] = tool_calls
        return message

    def _convert_call(self, item: ToolCallItem | BuiltinCallItem) -> Json:
        if isinstance(item, ToolCallItem):
            name = qualify_tool_name(item.namespace, item.name, self._separator)
        else:
            name = item.type.removesuffix("_call")
        return {"id": item.call_id, "type": "function", "function": {"name": name, "arguments": item.get_arguments()}}

    def _build_input_message(self, item: Any) -> Json | None:
        """Converts an item that is not from the assistant. Returns None if it has nothing for the prompt."""
        match item:
            case MessageItem():
                return {"role": item.role, "content": to_text_parts(item.content)}
            case AgentMessageItem():
                header = build_text_part(f"Message from agent {item.author} to agent {item.recipient}:")
                return {"role": "user", "content": [header, *to_text_parts(item.content)]}
            case ToolOutputItem():
                return {"role": "tool", "tool_call_id": item.call_id, "content": to_text_parts(item.output)}
            case BuiltinOutputItem():
                return {"role": "tool", "tool_call_id": item.call_id or item.id, "content": item.text}
            case AddedToolsItem(type="tool_search_output", execution="client"):
                found = AddedTools(self.add_tools(item.tools), text=_list_found_tools(item.tools))
                return {"role": "tool", "tool_call_id": item.call_id, "content": [found]}
            case AddedToolsItem():
                tools = self.add_tools(item.tools)
                return {"role": "system", "content": [AddedTools(tools)]} if tools else None
            case ConfigurationUpdateItem():
                _check_configuration_update(item)
                parts = self._apply_tool_update(item.tools)
                return {"role": "system", "content": parts} if parts else None
            case CompactionItem() if item.encrypted_content:
                return {"role": "user", "content": ENCRYPTED_PLACEHOLDER}
        return None

    def _apply_tool_update(self, update: ToolUpdate) -> list[Json | AddedTools]:
        """Returns the parts that tell the model of the update."""
        entries = update.add if update.replace is None else update.replace
        definitions = [entry.definition for entry in entries if entry.definition]
        kept_names = dict.fromkeys(self.resolve_references(entry.reference for entry in entries if entry.reference))
        kept_names |= {tool.get_name(self._separator): None for tool in iter_callable_tools(definitions)}

        candidates = self.resolve_references(update.remove) if update.replace is None else self._offered_names
        withdrawn = [name for name in dict.fromkeys(candidates) if name in self._offered_names]
        withdrawn = [name for name in withdrawn if name not in kept_names]
        restored = [name for name in kept_names if name in self.withdrawn_names]
        for name in withdrawn:
            del self._offered_names[name]
            self.withdrawn_names.add(name)
        for name in restored:
            self.withdrawn_names.remove(name)
            self._offered_names[name] = None

        parts: list[Json | AddedTools] = []
        if withdrawn:
            parts.append(build_withdrawal_notice(withdrawn))
        if restored:
            parts.append(build_restoration_notice(restored))
        if tools := self.add_tools(definitions):
            parts.append(AddedTools(tools))
        return parts


def iter_added_tools(items: Iterable[InputItem]) -> Iterator[ResponsesTool]:
    """Yields the tools that are defined in the middle of a conversation."""
    for item in items:
        if isinstance(item, AddedToolsItem):
            yield from item.tools
        elif isinstance(item, ConfigurationUpdateItem):
            entries = item.tools.add if item.tools.replace is None else item.tools.replace
            yield from (entry.definition for entry in entries if entry.definition)


def _skip_hosted_items(items: Sequence[InputItem]) -> Iterator[InputItem]:
    hosted_call_ids = set()
    for item in items:
        if isinstance(item, BuiltinCallItem) and item.is_hosted:
            hosted_call_ids.add(item.call_id)
        elif isinstance(item, BuiltinOutputItem) and item.call_id and item.call_id in hosted_call_ids:
            continue
        elif not isinstance(item, HostedItem):
            yield item


def _is_from_assistant(item: InputItem) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | ToolCallItem | BuiltinCallItem)


def _get_reasoning(item: ReasoningItem) -> str:
    # Clients send reasoning back in any of these three fields. The summary is the last resort.
    return join_text(item.content) or decode_reasoning(item.encrypted_content) or join_text(item.summary)


def _check_configuration_update(item: ConfigurationUpdateItem) -> None:
    if item.text.get("format") not in (None, {"type": "text"}):
        message = "input has a configuration_update that sets text.format: set it on the request instead"
        raise RequestError(message, "input")
    if item.reasoning.effort is not None:
        log_late_effort()


def _list_found_tools(tools: Iterable[ResponsesTool]) -> str:
    """Returns the result of a tool search, in the form that DeepSeek's hosted API gives it."""
    listing = list(map(_summarize_tool, iter_callable_tools(tools)))
    return json.dumps(listing, ensure_ascii=False, separators=(",", ":"))


def _summarize_tool(tool: CallableTool) -> Json:
    summary: Json = {"type": tool.definition.type, "name": tool.definition.name}
    if isinstance(tool.definition, FunctionTool):
        summary |= {key: tool.definition.raw.get(key) for key in ("description", "parameters", "strict")}
    if tool.namespace:
        summary["namespace"] = {"name": tool.namespace.name, "description": tool.namespace.description}
    return summary
