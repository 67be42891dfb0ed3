"""The request body of OpenAI's Responses API, and its conversion to a `Chat`.

The server stores no responses, so a request must hold the whole conversation.
"""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

from itertools import takewhile
from typing import Any, ClassVar, Literal

from rorqual.errors import RequestError
from rorqual.server.api.base.agent_request import AgentRequest
from rorqual.server.api.base.field_tables import UNSUPPORTED_FIELDS, UnsupportedField
from rorqual.server.api.base.objects import FailFastList, SettingsObject, TaggedUnion
from rorqual.server.api.base.request import ConversationRequest, GenerationRequest
from rorqual.server.api.base.withdrawn_tools import forbid_tools
from rorqual.server.api.openai.request import JsonSchema, PlainResponseFormat, to_structured_outputs
from rorqual.server.api.responses.history import HistoryConverter, iter_added_tools
from rorqual.server.api.responses.items import InputItem, MessageItem
from rorqual.server.api.responses.tools import (
    AllowedToolNames,
    CallableTool,
    NamespaceTool,
    ResponsesTool,
    ToolReference,
    is_hosted,
    iter_callable_tools,
)
from rorqual.text.chat.conversation import NAMESPACE_SEPARATORS, Chat, Json, ToolChoice


class JsonSchemaTextFormat(JsonSchema):
    type: Literal["json_schema"]


class TextConfig(SettingsObject):
    format: TaggedUnion[PlainResponseFormat | JsonSchemaTextFormat] = PlainResponseFormat(type="text")
    verbosity: Any = None  # No prompt format has a place for this hint.


class ResponsesRequest(AgentRequest, ConversationRequest, GenerationRequest):
    """The body of POST /v1/responses."""

    unsupported_fields: ClassVar = UNSUPPORTED_FIELDS | {
        "prompt": UnsupportedField(["", {}], "no prompts are stored, so send its text as instructions")
    }

    input: str | FailFastList[InputItem]
    instructions: str | None = None
    tools: FailFastList[ResponsesTool] = []
    tool_choice: Literal["none", "auto", "required"] | AllowedToolNames | ToolReference = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    max_output_tokens: int | None = None
    stop: str | FailFastList[str] | None = None
    include_stop_str_in_output: bool | None = None
    include: FailFastList[str] = []
    top_logprobs: int | None = None
    metadata: Json = {}

    @property
    def echoed_fields(self) -> Json:
        """The settings that a response repeats. What was ignored is left out, or shown as its default."""
        summary = self.reasoning.summary
        verbosity = self.text.verbosity
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {
                "effort": self.get_effort(),
                "summary": summary if summary in ("auto", "concise", "detailed") else None,
            },
            "text": {
                "format": self.text.format.model_dump(by_alias=True),
                "verbosity": verbosity if verbosity in ("low", "high") else "medium",
            },
            "tools": [tool.raw for tool in self.tools if not is_hosted(tool)],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.raw,
        }

    @property
    def response_schema(self) -> Json | None:
        if isinstance(self.text.format, JsonSchemaTextFormat):
            return self.text.format.schema_with_description
        return None

    def count_namespace_chars(self) -> int:
        """Returns how much text the namespaces add to the prompt, where each is repeated in every one of its tools."""
        return sum(
            (len(tool.name) + len(tool.description)) * len(tool.tools)
            for tool in self._get_all_tools()
            if isinstance(tool, NamespaceTool)
        )

    def index_callable_tools(self) -> dict[str, CallableTool]:
        """Maps each name under which some model knows a tool to that tool. A tool's own name takes precedence."""
        tools = list(iter_callable_tools(self._get_all_tools()))
        index = {tool.get_name(separator): tool for tool in tools for separator in NAMESPACE_SEPARATORS}
        return index | {tool.definition.name: tool for tool in tools if tool.namespace is None}

    def to_chat(self, namespace_separator: str) -> Chat:
        items = self._get_items()
        # For some models Codex sends its tools as the first item. No prefix precedes them, so they are listed as usual.
        tool_items = list(takewhile(lambda item: item.type == "additional_tools", items))
        converter = HistoryConverter(namespace_separator)
        tools = converter.add_tools([*self.tools, *iter_added_tools(tool_items)])

        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += converter.convert(items[len(tool_items) :])
        chat = Chat(
            messages=messages,
            tools=tools,
            tool_choice=self._convert_tool_choice(converter),
            response_schema=self.response_schema,
            json_object=self.text.format.type == "json_object",
            template_kwargs=self.template_kwargs(),
        )
        return forbid_tools(chat, converter.withdrawn_names)

    def sampling_kwargs(self) -> Json:
        kwargs = self.budget_kwargs() | super().sampling_kwargs()
        kwargs["max_tokens"] = self.max_output_tokens
        kwargs["logprobs"] = None
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            kwargs["logprobs"] = self.top_logprobs or 0
        return kwargs

    def structured_output_fields(self) -> dict[str, Json]:
        constraints = super().structured_output_fields()
        if self.text.format.type != "text":
            constraints["text"] = to_structured_outputs(self.response_schema)
        return constraints

    def error_field_names(self) -> dict[str, str]:
        return super().error_field_names() | {
            "max_tokens": "max_output_tokens",
            "logprobs": "top_logprobs",
            "prompt": "input",
            "messages": "input",
        }

    def _get_items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input

    def _get_all_tools(self) -> list[ResponsesTool]:
        return [*self.tools, *iter_added_tools(self._get_items())]

    def _convert_tool_choice(self, converter: HistoryConverter) -> ToolChoice:
        match self.tool_choice:
            case ToolReference() as reference:
                names = converter.resolve_references([reference])
                tool_choice = ToolChoice("required", names=names, parallel=False)
            case AllowedToolNames(mode=mode, tools=references):
                names = converter.resolve_references(references)
                tool_choice = ToolChoice(mode, names=names, parallel=self.parallel_tool_calls)
            case mode:
                return ToolChoice(mode, parallel=self.parallel_tool_calls)

        if names:
            return tool_choice
        if tool_choice.mode == "auto":
            return ToolChoice("none")
        raise RequestError("tool_choice demands a tool that is hosted, or is not among the tools", "tool_choice")
