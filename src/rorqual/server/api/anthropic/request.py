"""The request bodies of Anthropic's Messages API, and their conversion to a `Chat`."""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rorqual.errors import RequestError
from rorqual.server.api.base.agent_request import AgentRequest
from rorqual.server.api.base.field_tables import HARMLESS_FIELDS
from rorqual.server.api.base.objects import ApiObject, ContentParts, FailFastList, StrictObject, TaggedUnion
from rorqual.server.api.base.reasoning import decode_reasoning
from rorqual.server.api.base.request import ConversationRequest, GenerationRequest
from rorqual.server.api.base.thinking import EffortConfig
from rorqual.server.api.openai.request import TextPart
from rorqual.text.chat.conversation import Chat, Json, ToolChoice, to_json

# Claude Code's first system block differs between requests. It is dropped, as it would prevent every prefix cache hit.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header.*+\s*", re.IGNORECASE)

# This maps the fields of an Anthropic tool to the keys of an OpenAI function definition.
_FUNCTION_KEYS = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "input_examples": "input_examples",
    "strict": "strict",
}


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
    """A tool that a tool search has found. The prompt shows the definition of a deferred tool at this point."""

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


# These blocks may appear only in messages of one role.
_REQUIRED_ROLES: dict[type, str] = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user"}


class AnthropicMessage(ApiObject):
    role: Literal["user", "assistant", "system"]
    content: str | ContentParts[TaggedUnion[TextPart | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]]

    @property
    def blocks(self) -> list[Any]:
        if isinstance(self.content, str):
            return [TextPart(type="text", text=self.content)]
        return self.content


class AnthropicTool(ApiObject):
    """A tool that the client runs. Tools that Anthropic's servers define or run have another type, and are rejected."""

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: FailFastList[Json] = []
    strict: bool = False
    defer_loading: bool = False

    def to_function(self) -> Json:
        """Returns the function definition that the model sees, which has only the fields that the client sent."""
        return {key: getattr(self, field) for field, key in _FUNCTION_KEYS.items() if field in self.model_fields_set}


class AnthropicToolChoice(ApiObject):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class AnthropicNamedToolChoice(ApiObject):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class OutputFormat(StrictObject):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


class AnthropicCountTokensRequest(AgentRequest, ConversationRequest):
    """The body of POST /v1/messages/count_tokens, which has the fields of a message that determine its prompt."""

    # These do not change a token count. They take effect in `AnthropicMessagesRequest`, which declares them.
    ignored_fields: ClassVar = HARMLESS_FIELDS | {
        "max_tokens",
        "stop_sequences",
        "stream",
        "temperature",
        "top_k",
        "top_p",
    }

    messages: Annotated[FailFastList[AnthropicMessage], Field(min_length=1)]
    system: str | ContentParts[TextPart] = ""
    tools: FailFastList[AnthropicTool] = []
    tool_choice: TaggedUnion[AnthropicToolChoice | AnthropicNamedToolChoice] = AnthropicToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # This is the older name of `output_config.format`.

    @property
    def response_schema(self) -> Json | None:
        output_format = self.output_config.format or self.output_format
        return output_format.schema_ if output_format else None

    def to_chat(self) -> Chat:
        # A deferred tool is described in the tool result that finds it, and not at the start of the prompt, so that
        # finding it does not invalidate the cached prefix.
        deferred_functions = {tool.name: tool.to_function() for tool in self.tools if tool.defer_loading}
        messages = self._build_messages(undescribed_tools=dict(deferred_functions))
        tools = [{"function": tool.to_function()} for tool in self.tools if not tool.defer_loading]
        if deferred_functions and not tools:
            raise RequestError("tools cannot all have defer_loading", "tools")

        ends_with_assistant = self.messages[-1].role == "assistant"
        return Chat(
            messages=messages,
            tools=tools,
            tool_choice=self._convert_tool_choice(),
            response_schema=self.response_schema,
            add_generation_prompt=not ends_with_assistant,
            continue_final_message=ends_with_assistant,
            template_kwargs=self.template_kwargs(),
            deferred_tools=[{"function": function} for function in deferred_functions.values()],
        )

    def _build_messages(self, undescribed_tools: dict[str, Json]) -> list[Json]:
        """Converts the system prompt and the messages. Consecutive messages of one role are merged first."""
        messages: list[Json] = []
        system_texts = [self.system] if isinstance(self.system, str) else [part.text for part in self.system]
        system_texts = [text for text in system_texts if text and not _BILLING_HEADER.fullmatch(text)]
        if system_texts:
            messages.append({"role": "system", "content": "\n\n".join(system_texts)})

        for role, group in groupby(self.messages, lambda message: message.role):
            blocks = [block for message in group for block in message.blocks]
            _check_block_roles(role, blocks)
            if role == "assistant":
                messages.append(_build_assistant_message(blocks))
            else:
                messages += _iter_input_messages(role, blocks, undescribed_tools)
        return messages

    def _convert_tool_choice(self) -> ToolChoice:
        tool_choice = self.tool_choice
        if isinstance(tool_choice, AnthropicNamedToolChoice):
            return ToolChoice("required", names=[tool_choice.name], parallel=False)
        mode: Any = "required" if tool_choice.type == "any" else tool_choice.type
        return ToolChoice(mode, parallel=not tool_choice.disable_parallel_tool_use)


class AnthropicMessagesRequest(AnthropicCountTokensRequest, GenerationRequest):
    """The body of POST /v1/messages."""

    ignored_fields: ClassVar = HARMLESS_FIELDS
    clamps_max_tokens: ClassVar = True

    max_tokens: Annotated[int, Field(ge=0)]
    stop_sequences: Annotated[str, Field(min_length=1)] | FailFastList[str] = []

    @property
    def is_prompt_only(self) -> bool:
        # This is Anthropic's way to warm the prefix cache.
        return self.max_tokens == 0

    def sampling_kwargs(self) -> Json:
        kwargs = self.budget_kwargs() | super().sampling_kwargs()
        kwargs["stop"] = self.stop_sequences
        if self.is_prompt_only:
            kwargs["max_tokens"] = 1
            kwargs.pop("min_tokens", None)
        return kwargs

    def structured_output_fields(self) -> dict[str, Json]:
        constraints = super().structured_output_fields()
        if self.output_config.format:
            constraints["output_config"] = {"json": self.output_config.format.schema_}
        if self.output_format:
            constraints["output_format"] = {"json": self.output_format.schema_}
        return constraints

    def error_field_names(self) -> dict[str, str]:
        return super().error_field_names() | {"stop": "stop_sequences", "prompt": "messages"}


def _check_block_roles(role: str, blocks: list[Any]) -> None:
    for block in blocks:
        required_role = _REQUIRED_ROLES.get(type(block), role)
        if role != required_role:
            message = f"messages: a {block.type} block cannot be in a message whose role is {role}"
            raise RequestError(message, "messages")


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
        else:
            texts.append(block.text)

    reasoning = "\n\n".join(filter(None, reasoning_texts))
    return {
        "role": "assistant",
        "content": "\n\n".join(texts),
        "reasoning": reasoning or None,
        "tool_calls": tool_calls or None,
    }


def _iter_input_messages(role: str, blocks: list[Any], undescribed_tools: dict[str, Json]) -> Iterator[Json]:
    """Yields a `tool` message for each tool result, and a message of `role` for each run of other blocks."""
    for is_tool_result, group in groupby(blocks, lambda block: isinstance(block, ToolResultBlock)):
        if is_tool_result:
            for block in group:
                content = _join_text(block.content, undescribed_tools)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        else:
            yield {"role": role, "content": _join_text(list(group), undescribed_tools)}


def _join_text(content: str | list[Any], undescribed_tools: dict[str, Json]) -> str:
    """Joins the text of a list of content blocks.

    The first reference to a deferred tool becomes its definition, and removes it from `undescribed_tools`. Any other
    tool reference shows only the tool's name.
    """
    if isinstance(content, str):
        return content

    texts = []
    for block in content:
        if isinstance(block, ToolReferenceBlock):
            definition = undescribed_tools.pop(block.tool_name, {"name": block.tool_name})
            texts.append(to_json(definition))
        else:
            texts.append(block.text)
    return "\n\n".join(texts)
