"""The request body of OpenAI's Responses API, and its conversion to a `Chat`.

The server stores no responses, so a request must hold the whole conversation.
"""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, model_validator

from rorqual.errors import RequestError
from rorqual.server.api.base.agent_request import AgentRequest
from rorqual.server.api.base.field_tables import UNSUPPORTED_FIELDS, UnsupportedField
from rorqual.server.api.base.objects import (
    ApiObject,
    ContentParts,
    FailFastList,
    SettingsObject,
    TaggedUnion,
    VerbatimObject,
)
from rorqual.server.api.base.reasoning import decode_reasoning
from rorqual.server.api.base.request import ConversationRequest, GenerationRequest
from rorqual.server.api.openai.request import (
    FunctionDefinition,
    JsonSchema,
    PlainResponseFormat,
    RefusalPart,
    to_structured_outputs,
)
from rorqual.text.chat.conversation import Chat, Json, ToolChoice, to_json

_CUSTOM_TOOL_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# A namespace's name and description are repeated in each of its tools. This limits the total repeated text to about
# eight times what a context of a million tokens can hold.
_MAX_NAMESPACE_CHARS = 1 << 25


class TextContent(ApiObject):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Content = str | ContentParts[TaggedUnion[TextContent | RefusalPart]]


class MessageItem(ApiObject):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(ApiObject):
    type: Literal["reasoning"]
    content: ContentParts[TextContent] = []
    summary: ContentParts[TextContent] = []
    encrypted_content: str = ""


class ToolCallItem(ApiObject):
    """An earlier tool call. A function call has `arguments`, and a custom tool call has `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class ToolOutputItem(ApiObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


InputItem = MessageItem | ReasoningItem | ToolCallItem | ToolOutputItem


def _add_default_item_type(item: Any) -> Any:
    """Marks an input item that has no `type` as a message, so that the tagged union can select it."""
    if not isinstance(item, dict):
        return item
    return item | {"type": item.get("type") or "message"}


class FunctionTool(FunctionDefinition):
    type: Literal["function"]

    def to_function(self) -> Json:
        """Returns the function definition that the model sees, with its keys in the client's order."""
        return {
            key: value
            for key, value in self.raw.items()
            if key in FunctionDefinition.model_fields and value is not None
        }


class CustomToolFormat(ApiObject):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(VerbatimObject):
    """A tool whose input is free text. The model sees it as a function with one string parameter."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomToolFormat = CustomToolFormat(type="text")

    def to_function(self) -> Json:
        """Returns the function definition that the model sees. A grammar is described in it, but not enforced."""
        description = self.description
        if self.format.type == "grammar":
            description += f"\n\nThe input follows this {self.format.syntax} grammar:\n{self.format.definition}"
        return {"name": self.name, "description": description, "parameters": _CUSTOM_TOOL_PARAMETERS}


class NamespaceTool(VerbatimObject):
    """A named group of tools. The model sees each tool as NAMESPACE__NAME."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: FailFastList[TaggedUnion[FunctionTool | CustomTool]]


class CachedWebSearchTool(ApiObject):
    """A search of the server's cached web pages, which Codex sends by default. There are none, so it is dropped."""

    type: Literal["web_search"]
    external_web_access: Literal[False]

    @model_validator(mode="before")
    @classmethod
    def _reject_live_search(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("external_web_access") is not False:
            raise ValueError('web_search is not supported (in Codex, set web_search = "disabled")')
        return tool


class NamedToolChoice(VerbatimObject):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedToolNames(VerbatimObject):
    """A `tool_choice` that shows the model every tool, but lets it call only some."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FailFastList[NamedToolChoice]


class JsonSchemaTextFormat(JsonSchema):
    type: Literal["json_schema"]


class TextConfig(SettingsObject):
    format: TaggedUnion[PlainResponseFormat | JsonSchemaTextFormat] = PlainResponseFormat(type="text")
    verbosity: Any = None  # No prompt format has a place for this hint.


class ResponsesRequest(AgentRequest, ConversationRequest, GenerationRequest):
    """The body of POST /v1/responses."""

    unsupported_fields: ClassVar = UNSUPPORTED_FIELDS | {
        "prompt": UnsupportedField(advice="no prompts are stored, so send its text as instructions")
    }

    input: str | FailFastList[Annotated[TaggedUnion[InputItem], BeforeValidator(_add_default_item_type)]]
    instructions: str | None = None
    tools: FailFastList[TaggedUnion[FunctionTool | CustomTool | NamespaceTool | CachedWebSearchTool]] = []
    tool_choice: Literal["none", "auto", "required"] | TaggedUnion[NamedToolChoice | AllowedToolNames] = "auto"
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
            "tools": [tool.raw for tool in self.tools if isinstance(tool, VerbatimObject)],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.raw,
        }

    @property
    def response_schema(self) -> Json | None:
        if isinstance(self.text.format, JsonSchemaTextFormat):
            return self.text.format.schema_with_description
        return None

    def check_supported(self) -> None:
        num_repeated_chars = sum(
            (len(tool.name) + len(tool.description)) * len(tool.tools)
            for tool in self.tools
            if isinstance(tool, NamespaceTool)
        )
        if num_repeated_chars > _MAX_NAMESPACE_CHARS:
            raise RequestError(
                "tools are too long: a namespace's name and description are repeated in each of its tools, "
                f"which adds up to more than {_MAX_NAMESPACE_CHARS} characters",
                "tools",
            )
        super().check_supported()

    def iter_callable_tools(self) -> Iterator[tuple[str, NamespaceTool | None, FunctionTool | CustomTool]]:
        """Yields the name that the model sees, the namespace and the definition of each tool that it may call."""
        for tool in self.tools:
            if isinstance(tool, NamespaceTool):
                for member in tool.tools:
                    yield _qualify_tool_name(tool.name, member.name), tool, member
            elif not isinstance(tool, CachedWebSearchTool):
                yield tool.name, None, tool

    def to_chat(self) -> Chat:
        return Chat(
            messages=self._build_messages(),
            tools=self._convert_tools(),
            tool_choice=self._convert_tool_choice(),
            response_schema=self.response_schema,
            template_kwargs=self.template_kwargs(),
        )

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

    def _build_messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        items: list[Any] = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        # Consecutive items from the assistant (reasoning, text and tool calls) make up a single chat message.
        for is_from_assistant, group in groupby(items, _is_from_assistant):
            if is_from_assistant:
                messages.append(_build_assistant_message(group))
            else:
                messages += map(_build_input_message, group)
        return messages

    def _convert_tools(self) -> list[Json]:
        tools = []
        for name, namespace, tool in self.iter_callable_tools():
            function = tool.to_function() | {"name": name}
            if namespace and namespace.description:
                function["description"] = f"{namespace.description}\n{function.get('description', '')}"
            tools.append({"function": function})
        return tools

    def _convert_tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case NamedToolChoice(namespace=namespace, name=name):
                return ToolChoice("required", names=[_qualify_tool_name(namespace, name)], parallel=False)
            case AllowedToolNames(mode=mode, tools=allowed_tools):
                names = [_qualify_tool_name(tool.namespace, tool.name) for tool in allowed_tools]
                return ToolChoice(mode, names=names, parallel=self.parallel_tool_calls)
            case mode:
                return ToolChoice(mode, parallel=self.parallel_tool_calls)


def _is_from_assistant(item: InputItem) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return not isinstance(item, ToolOutputItem)


def _build_assistant_message(items: Iterable[MessageItem | ReasoningItem | ToolCallItem]) -> Json:
    """Merges consecutive items from the assistant into one chat message."""
    texts: list[str] = []
    reasoning_texts: list[str] = []
    tool_calls: list[Json] = []
    for item in items:
        if isinstance(item, ToolCallItem):
            arguments = item.arguments if item.type == "function_call" else to_json({"input": item.input})
            function = {"name": _qualify_tool_name(item.namespace, item.name), "arguments": arguments}
            tool_calls.append({"id": item.call_id, "type": "function", "function": function})
        elif isinstance(item, MessageItem):
            texts.append(_join_text(item.content))
        else:
            # Clients send reasoning back in any of these three fields. The summary is the last resort.
            reasoning = _join_text(item.content) or decode_reasoning(item.encrypted_content) or _join_text(item.summary)
            reasoning_texts.append(reasoning)

    message: Json = {"role": "assistant", "content": "\n\n".join(filter(None, texts))}
    if reasoning_texts:
        message["reasoning"] = "\n\n".join(filter(None, reasoning_texts))
    if tool_calls:
        message["tool_calls"] = tool_calls
    return message


def _build_input_message(item: MessageItem | ToolOutputItem) -> Json:
    """Converts an item that is not from the assistant to a chat message."""
    if isinstance(item, ToolOutputItem):
        return {"role": "tool", "tool_call_id": item.call_id, "content": _join_text(item.output)}
    return {"role": item.role, "content": _join_text(item.content)}


def _qualify_tool_name(namespace: str, name: str) -> str:
    if not namespace:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def _join_text(content: str | list[Any]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(part.text for part in content)
