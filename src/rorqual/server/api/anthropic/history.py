"""Converts the messages of Anthropic's Messages API to those of a `Chat`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from rorqual.errors import RequestError
from rorqual.server.api.anthropic.blocks import (
    AnthropicMessage,
    CompactionBlock,
    McpToolName,
    ThinkingBlock,
    ToolChangeBlock,
    ToolDefinition,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from rorqual.server.api.base.content import build_text_part
from rorqual.server.api.base.reasoning import decode_reasoning
from rorqual.server.api.base.thinking import log_late_effort
from rorqual.server.api.base.withdrawn_tools import build_restoration_notice, build_withdrawal_notice
from rorqual.text.chat.conversation import AddedTools, Json

# These blocks may appear only in messages of the given roles.
_ALLOWED_ROLES: dict[type, tuple[str, ...]] = {
    ThinkingBlock: ("assistant",),
    ToolUseBlock: ("assistant",),
    ToolResultBlock: ("user",),
    ToolReferenceBlock: ("user", "system"),
}


class HistoryConverter:
    """Converts one conversation, and tracks the tools that it adds and withdraws on the way."""

    def __init__(self, tools: Mapping[str, Json]) -> None:
        """`tools` maps the names of the request's tools to their `Chat` form."""
        self._tools = dict(tools)
        self.withdrawn_names: set[str] = set()

    def convert(self, messages: Iterable[AnthropicMessage]) -> Iterator[Json]:
        """Yields the chat messages. Consecutive messages from the user, or from the assistant, are merged first."""
        for role, group in groupby(messages, lambda message: message.role):
            if role == "system":
                for message in group:
                    yield from self._convert_system_message(message)
                continue

            blocks = [block for message in group for block in message.blocks]
            _check_block_roles(role, blocks)
            if role == "user":
                yield from self._convert_user_blocks(blocks)
                continue
            # The assistant's turn cannot describe tools, so a system message before it does.
            if tool_parts := self._convert_blocks(_iter_tool_changes(blocks)):
                yield {"role": "system", "content": tool_parts}
            yield _build_assistant_message(blocks)

    def _convert_system_message(self, message: AnthropicMessage) -> Iterator[Json]:
        if message.output_config.effort is not None:
            log_late_effort()
        _check_block_roles("system", message.blocks)
        if parts := self._convert_blocks(message.blocks):
            yield {"role": "system", "content": parts}

    def _convert_user_blocks(self, blocks: list[Any]) -> Iterator[Json]:
        """Yields a `tool` message for each tool result, and a user message for each run of other blocks."""
        for is_tool_result, group in groupby(blocks, lambda block: isinstance(block, ToolResultBlock)):
            if is_tool_result:
                yield from map(self._convert_tool_result, group)
            else:
                yield {"role": "user", "content": self._convert_blocks(group)}

    def _convert_tool_result(self, block: ToolResultBlock) -> Json:
        content = block.content if isinstance(block.content, str) else self._convert_blocks(block.content)
        return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}

    def _convert_blocks(self, blocks: Iterable[Any]) -> list[Json | AddedTools]:
        parts: list[Json | AddedTools] = []
        for block in blocks:
            if isinstance(block, ToolChangeBlock):
                parts += self._apply_tool_change(block)
            elif isinstance(block, ToolReferenceBlock):
                parts.append(self._convert_tool_reference(block.tool_name))
            else:
                parts.append(build_text_part(block.text))
                if isinstance(block, CompactionBlock):
                    parts += self._convert_blocks(block.tool_changes)
        return parts

    def _convert_tool_reference(self, name: str) -> Json | AddedTools:
        # A client drops a tool from its list when the tool's MCP server stops, but keeps the references to it.
        if name not in self._tools:
            return build_text_part(name)
        return AddedTools([self._tools[name]], text=name)

    def _apply_tool_change(self, block: ToolChangeBlock) -> Iterator[Json | AddedTools]:
        if isinstance(block.tool, McpToolName):
            return
        if isinstance(block.tool, ToolDefinition):
            name = block.tool.definition.name
            self._tools[name] = {"function": block.tool.definition.to_function()}
        else:
            name = block.tool.name

        if block.type == "tool_removal":
            if name in self._tools:
                self.withdrawn_names.add(name)
            yield build_withdrawal_notice([name])
        elif name in self._tools:
            if name in self.withdrawn_names:
                self.withdrawn_names.remove(name)
                yield build_restoration_notice([name])
            yield AddedTools([self._tools[name]])


def _check_block_roles(role: str, blocks: list[Any]) -> None:
    for block in blocks:
        if role not in _ALLOWED_ROLES.get(type(block), (role,)):
            message = f"messages: a {block.type} block cannot be in a message whose role is {role}"
            raise RequestError(message, "messages")


def _iter_tool_changes(blocks: list[Any]) -> Iterator[ToolChangeBlock]:
    for block in blocks:
        if isinstance(block, ToolChangeBlock):
            yield block
        elif isinstance(block, CompactionBlock):
            yield from block.tool_changes


def _build_assistant_message(blocks: list[Any]) -> Json:
    """Merges the assistant's thinking, text and tool use blocks into one chat message."""
    texts: list[str] = []
    reasoning_texts: list[str] = []
    tool_calls: list[Json] = []
    for block in blocks:
        if isinstance(block, ThinkingBlock):
            reasoning_texts.append(decode_reasoning(block.signature) or block.thinking)
        elif isinstance(block, ToolUseBlock):
            function = {"name": block.name, "arguments": block.input}
            tool_calls.append({"id": block.id, "type": "function", "function": function})
        elif not isinstance(block, ToolChangeBlock):
            texts.append(block.text)

    reasoning = "\n\n".join(filter(None, reasoning_texts))
    return {
        "role": "assistant",
        "content": "\n\n".join(filter(None, texts)),
        "reasoning": reasoning or None,
        "tool_calls": tool_calls or None,
    }
