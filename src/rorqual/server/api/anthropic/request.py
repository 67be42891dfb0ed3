"""The body of Anthropic's Messages API, which becomes a chat."""

# ruff: noqa: RUF012

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rorqual.errors import RequestError
from rorqual.server.api.base import ByType, Conversation, GenerationBody, Items, Object, Parts, Settings, unseal
from rorqual.server.api.openai.request import TextPart, Thinking, thinking_budget, thinking_variables
from rorqual.text.chat.conversation import Chat, Json, ToolChoice, to_json

# Claude Code's first system block, which would spoil every prefix hit.
_BILLING = re.compile(r"x-anthropic-billing-header.*+\s*", re.IGNORECASE)


class TextSource(Object):
    type: Literal["text"]
    data: str


class Citations(Object):
    enabled: Literal[False] = False


class Document(Object):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""
    citations: Citations = Citations()

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.title, self.context, self.source.data]))


class ToolReference(Object):
    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(Object):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(Object):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Object):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Parts[ByType[TextPart | Document | ToolReference]] = ""


_OWNERS: dict[type, str] = {ThinkingBlock: "assistant", ToolUse: "assistant", ToolResult: "user"}


class Turn(Object):
    role: Literal["user", "assistant", "system"]
    content: str | Parts[ByType[TextPart | Document | ThinkingBlock | ToolUse | ToolResult]]

    @property
    def blocks(self) -> list[Any]:
        return [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class ClientTool(Object):
    """Tools that Anthropic's servers define or run have another `type`."""

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: Items[Json] = []
    strict: bool = False
    defer_loading: bool = False

    def function(self) -> Json:
        names = {name: name for name in ("name", "description", "input_schema", "input_examples", "strict")}
        names["input_schema"] = "parameters"
        return {theirs: getattr(self, ours) for ours, theirs in names.items() if ours in self.model_fields_set}


class AnyChoice(Settings):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedChoice(Settings):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class ShownThinking(Thinking):
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Settings):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Settings):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class MessagesConversation(Conversation):
    idle: ClassVar = {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
    idle |= {"max_tokens", "stream", "stop_sequences", "temperature", "top_k", "top_p"}  # to a count
    off: ClassVar = {
        "context_management": [{}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}],
        "mcp_servers": [[]],
    }

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Parts[TextPart] = ""
    tools: Items[ClientTool] = []
    tool_choice: ByType[AnyChoice | NamedChoice] = AnyChoice(type="auto")
    thinking: ShownThinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its older place

    @property
    def response_schema(self) -> Json | None:
        format = self.output_config.format or self.output_format
        return format.schema_ if format else None

    def chat(self) -> Chat:
        system = [self.system] if isinstance(self.system, str) else [part.text for part in self.system]
        system = [text for text in system if text and not _BILLING.fullmatch(text)]
        messages: list[Json] = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        # A deferred tool is described where it is found, so that finding it leaves the cached prefix as it is.
        deferred = {tool.name: tool.function() for tool in self.tools if tool.defer_loading}
        unlisted = [{"function": function} for function in deferred.values()]
        for role, turns in groupby(self.messages, lambda turn: turn.role):
            messages += _messages(role, [block for turn in turns for block in turn.blocks], deferred)
        given, prefilled = self.tool_choice, self.messages[-1].role == "assistant"
        if isinstance(given, NamedChoice):
            choice = ToolChoice("required", [given.name], parallel=False)
        else:
            mode: Any = "required" if given.type == "any" else given.type
            choice = ToolChoice(mode, None, not given.disable_parallel_tool_use)
        tools = [{"function": tool.function()} for tool in self.tools if not tool.defer_loading]
        if unlisted and not tools:
            raise RequestError("tools cannot all have defer_loading", "tools")
        variables = thinking_variables(self.thinking, self.output_config.effort) | self.chat_template_kwargs
        return Chat(messages, tools, choice, self.response_schema, not prefilled, prefilled, variables, unlisted)

    def in_own_terms(self, error: RequestError) -> RequestError:
        if "maximum context length" in str(error):  # Claude Code compacts its history when it sees these words
            return RequestError(f"prompt is too long: {error}", "messages")
        return super().in_own_terms(error)


def _messages(role: str, blocks: list[Any], deferred: dict[str, Json]) -> Iterator[Json]:
    for block in blocks:
        if _OWNERS.get(type(block), role) != role:
            raise RequestError(f"messages: a {block.type} block cannot be in a message of the {role}", "messages")
    if role == "assistant":
        thoughts = [unseal(b.signature) or b.thinking for b in blocks if isinstance(b, ThinkingBlock)]
        calls = [
            {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}}
            for b in blocks
            if isinstance(b, ToolUse)
        ]
        turn = {"role": role, "content": _text([b for b in blocks if isinstance(b, TextPart | Document)], deferred)}
        yield turn | {"reasoning": "\n\n".join(filter(None, thoughts)) or None, "tool_calls": calls or None}
        return
    for are_results, run in groupby(blocks, lambda block: isinstance(block, ToolResult)):
        if are_results:
            yield from (
                {"role": "tool", "tool_call_id": b.tool_use_id, "content": _text(b.content, deferred)} for b in run
            )
        else:
            yield {"role": role, "content": _text(list(run), deferred)}


def _text(content: str | list[Any], deferred: dict[str, Json]) -> str:
    """Only the first reference to a tool describes it."""
    if isinstance(content, str):
        return content
    return "\n\n".join(
        to_json(deferred.pop(b.tool_name, {"name": b.tool_name})) if isinstance(b, ToolReference) else b.text
        for b in content
    )


class MessagesBody(MessagesConversation, GenerationBody):
    shrinks_to_fit: ClassVar = True

    max_tokens: int
    stop_sequences: Items[str] = []

    def sampling_options(self) -> Json:
        return thinking_budget(self.thinking) | super().sampling_options() | {"stop": self.stop_sequences}

    def output_forms(self) -> dict[str, Json]:
        formats = {"output_config": self.output_config.format, "output_format": self.output_format}
        return super().output_forms() | {name: {"json": given.schema_} for name, given in formats.items() if given}

    def own_names(self) -> dict[str, str]:
        return super().own_names() | {"stop": "stop_sequences", "prompt": "messages"}
