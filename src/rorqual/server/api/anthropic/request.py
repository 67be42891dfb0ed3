"""The body of Anthropic's Messages API, which becomes a chat."""

# ruff: noqa: RUF012

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rorqual.errors import RequestError
from rorqual.server.api.base.reasoning import decode_reasoning
from rorqual.server.api.base.request import (
    ApiObject,
    ContentParts,
    ConversationRequest,
    FailFastList,
    GenerationRequest,
    StrictObject,
    TaggedUnion,
)
from rorqual.server.api.openai.request import (
    TextPart,
    ThinkingConfig,
    thinking_sampling_kwargs,
    thinking_template_kwargs,
)
from rorqual.text.chat.conversation import Chat, Json, ToolChoice, to_json

# Claude Code's first system block, which would spoil every prefix hit.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header.*+\s*", re.IGNORECASE)


class TextSource(ApiObject):
    type: Literal["text"]
    data: str


class Citations(ApiObject):
    enabled: Literal[False] = False


class DocumentBlock(ApiObject):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""
    citations: Citations = Citations()

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.title, self.context, self.source.data]))


class ToolReferenceBlock(ApiObject):
    type: Literal["tool_reference"]
    tool_name: str


class ThinkingBlock(ApiObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(ApiObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(ApiObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | ContentParts[TaggedUnion[TextPart | DocumentBlock | ToolReferenceBlock]] = ""


_REQUIRED_ROLES: dict[type, str] = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user"}


class AnthropicMessage(ApiObject):
    role: Literal["user", "assistant", "system"]
    content: str | ContentParts[TaggedUnion[TextPart | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]]

    @property
    def blocks(self) -> list[Any]:
        return [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class AnthropicTool(ApiObject):
    """Tools that Anthropic's servers define or run have another `type`."""

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: FailFastList[Json] = []
    strict: bool = False
    defer_loading: bool = False

    def to_function(self) -> Json:
        names = {name: name for name in ("name", "description", "input_schema", "input_examples", "strict")}
        names["input_schema"] = "parameters"
        return {theirs: getattr(self, ours) for ours, theirs in names.items() if ours in self.model_fields_set}


class AnthropicToolChoice(StrictObject):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class AnthropicNamedToolChoice(StrictObject):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class AnthropicThinkingConfig(ThinkingConfig):
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(StrictObject):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(StrictObject):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class AnthropicCountTokensRequest(ConversationRequest):
    ignored_fields: ClassVar = {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
    ignored_fields |= {"max_tokens", "stream", "stop_sequences", "temperature", "top_k", "top_p"}  # to a count
    unsupported_fields: ClassVar = {
        "context_management": [{}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}],
        "mcp_servers": [[]],
    }

    messages: Annotated[FailFastList[AnthropicMessage], Field(min_length=1)]
    system: str | ContentParts[TextPart] = ""
    tools: FailFastList[AnthropicTool] = []
    tool_choice: TaggedUnion[AnthropicToolChoice | AnthropicNamedToolChoice] = AnthropicToolChoice(type="auto")
    thinking: AnthropicThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its older place

    @property
    def response_schema(self) -> Json | None:
        format = self.output_config.format or self.output_format
        return format.schema_ if format else None

    def to_chat(self) -> Chat:
        system = [self.system] if isinstance(self.system, str) else [part.text for part in self.system]
        system = [text for text in system if text and not _BILLING_HEADER.fullmatch(text)]
        messages: list[Json] = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        # A deferred tool is described where it is found, so that finding it leaves the cached prefix as it is.
        deferred = {tool.name: tool.to_function() for tool in self.tools if tool.defer_loading}
        unlisted = [{"function": function} for function in deferred.values()]
        for role, turns in groupby(self.messages, lambda turn: turn.role):
            messages += _convert_blocks(role, [block for turn in turns for block in turn.blocks], deferred)
        given, prefilled = self.tool_choice, self.messages[-1].role == "assistant"
        if isinstance(given, AnthropicNamedToolChoice):
            choice = ToolChoice("required", [given.name], parallel=False)
        else:
            mode: Any = "required" if given.type == "any" else given.type
            choice = ToolChoice(mode, None, not given.disable_parallel_tool_use)
        tools = [{"function": tool.to_function()} for tool in self.tools if not tool.defer_loading]
        if unlisted and not tools:
            raise RequestError("tools cannot all have defer_loading", "tools")
        variables = thinking_template_kwargs(self.thinking, self.output_config.effort) | self.chat_template_kwargs
        return Chat(messages, tools, choice, self.response_schema, not prefilled, prefilled, variables, unlisted)

    def rename_error_fields(self, error: RequestError) -> RequestError:
        if "maximum context length" in str(error):  # Claude Code compacts its history when it sees these words
            return RequestError(f"prompt is too long: {error}", "messages")
        return super().rename_error_fields(error)


def _convert_blocks(role: str, blocks: list[Any], deferred: dict[str, Json]) -> Iterator[Json]:
    for block in blocks:
        if _REQUIRED_ROLES.get(type(block), role) != role:
            raise RequestError(f"messages: a {block.type} block cannot be in a message of the {role}", "messages")
    if role == "assistant":
        thoughts = [decode_reasoning(b.signature) or b.thinking for b in blocks if isinstance(b, ThinkingBlock)]
        calls = [
            {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}}
            for b in blocks
            if isinstance(b, ToolUseBlock)
        ]
        turn = {
            "role": role,
            "content": _join_text([b for b in blocks if isinstance(b, TextPart | DocumentBlock)], deferred),
        }
        yield turn | {"reasoning": "\n\n".join(filter(None, thoughts)) or None, "tool_calls": calls or None}
        return
    for are_results, run in groupby(blocks, lambda block: isinstance(block, ToolResultBlock)):
        if are_results:
            yield from (
                {"role": "tool", "tool_call_id": b.tool_use_id, "content": _join_text(b.content, deferred)} for b in run
            )
        else:
            yield {"role": role, "content": _join_text(list(run), deferred)}


def _join_text(content: str | list[Any], deferred: dict[str, Json]) -> str:
    """Only the first reference to a tool describes it."""
    if isinstance(content, str):
        return content
    return "\n\n".join(
        to_json(deferred.pop(b.tool_name, {"name": b.tool_name})) if isinstance(b, ToolReferenceBlock) else b.text
        for b in content
    )


class AnthropicMessagesRequest(AnthropicCountTokensRequest, GenerationRequest):
    clamps_max_tokens: ClassVar = True

    max_tokens: int
    stop_sequences: FailFastList[str] = []

    def sampling_kwargs(self) -> Json:
        return thinking_sampling_kwargs(self.thinking) | super().sampling_kwargs() | {"stop": self.stop_sequences}

    def structured_output_fields(self) -> dict[str, Json]:
        formats = {"output_config": self.output_config.format, "output_format": self.output_format}
        return super().structured_output_fields() | {
            name: {"json": given.schema_} for name, given in formats.items() if given
        }

    def error_field_names(self) -> dict[str, str]:
        return super().error_field_names() | {"stop": "stop_sequences", "prompt": "messages"}
