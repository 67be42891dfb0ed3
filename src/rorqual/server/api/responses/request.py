"""The body of OpenAI's Responses API, which becomes a chat. Nothing is stored, so it holds the whole history."""

# ruff: noqa: RUF012

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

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
    VerbatimObject,
)
from rorqual.server.api.openai.request import (
    OPENAI_IGNORED_FIELDS,
    FunctionDefinition,
    JsonSchema,
    PlainResponseFormat,
    ReasoningEffort,
    RefusalPart,
    to_structured_outputs,
)
from rorqual.text.chat.conversation import Chat, Json, ToolChoice, to_json

_CUSTOM_TOOL_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_MAX_NAMESPACE_CHARS = 1 << 25  # characters that namespaces add to their tools: about eight times the longest context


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


class FunctionTool(FunctionDefinition):
    type: Literal["function"]

    def to_function(self) -> Json:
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
    """Its input is free text. The model sees a function of one string."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomToolFormat = CustomToolFormat(type="text")

    def to_function(self) -> Json:
        grammar = f"\n\nThe input follows this {self.format.syntax} grammar:\n{self.format.definition}"
        description = self.description + (grammar if self.format.type == "grammar" else "")
        return {"name": self.name, "description": description, "parameters": _CUSTOM_TOOL_PARAMETERS}


class NamespaceTool(VerbatimObject):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: FailFastList[TaggedUnion[FunctionTool | CustomTool]]


class CachedWebSearchTool(ApiObject):
    """Codex offers it unasked. It may search only what the server has cached, which is nothing."""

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
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FailFastList[NamedToolChoice]


class ReasoningConfig(StrictObject):
    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class JsonSchemaTextFormat(JsonSchema):
    type: Literal["json_schema"]


class TextConfig(StrictObject):
    format: TaggedUnion[PlainResponseFormat | JsonSchemaTextFormat] = PlainResponseFormat(type="text")
    verbosity: Literal["medium"] = "medium"


def _add_default_item_type(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


class ResponsesRequest(ConversationRequest, GenerationRequest):
    ignored_fields: ClassVar = OPENAI_IGNORED_FIELDS | {"client_metadata", "stream_options", "max_tool_calls"}
    unsupported_fields: ClassVar = {
        "background": [False],
        "truncation": ["disabled"],
        "context_management": [[]],
        "priority": [0],
    }

    input: (
        str
        | FailFastList[
            Annotated[
                TaggedUnion[MessageItem | ReasoningItem | ToolCallItem | ToolOutputItem],
                BeforeValidator(_add_default_item_type),
            ]
        ]
    )
    instructions: str | None = None
    tools: FailFastList[TaggedUnion[FunctionTool | CustomTool | NamespaceTool | CachedWebSearchTool]] = []
    tool_choice: Literal["none", "auto", "required"] | TaggedUnion[NamedToolChoice | AllowedToolNames] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    max_output_tokens: int | None = None
    stop: str | FailFastList[str] | None = None
    include: FailFastList[str] = []
    top_logprobs: int | None = None
    metadata: dict[str, str] = Field({})

    @property
    def response_schema(self) -> Json | None:
        return self.text.format.schema_with_description if isinstance(self.text.format, JsonSchemaTextFormat) else None

    def check_supported(self) -> None:
        for name in {"previous_response_id", "conversation"} & (self.model_extra or {}).keys():
            raise RequestError(f"{name} is not supported, as nothing is stored: send the whole history as input", name)
        spaces = [tool for tool in self.tools if isinstance(tool, NamespaceTool)]
        if (
            sum((len(space.name) + len(space.description)) * len(space.tools) for space in spaces)
            > _MAX_NAMESPACE_CHARS
        ):
            cause = "a namespace's name and description are repeated in each of its tools"
            raise RequestError(
                f"tools are too long: {cause}, which makes over {_MAX_NAMESPACE_CHARS} characters", "tools"
            )
        super().check_supported()

    def callable_tools(self) -> Iterator[tuple[str, NamespaceTool | None, FunctionTool | CustomTool]]:
        """Each with the name by which the model knows it."""
        for tool in self.tools:
            if isinstance(tool, NamespaceTool):
                yield from ((_qualify_tool_name(tool.name, inner.name), tool, inner) for inner in tool.tools)
            elif not isinstance(tool, CachedWebSearchTool):
                yield tool.name, None, tool

    def to_chat(self) -> Chat:
        tools = []
        for name, namespace, tool in self.callable_tools():
            function = tool.to_function() | {"name": name}
            if namespace and namespace.description:
                function["description"] = f"{namespace.description}\n{function.get('description', '')}"
            tools.append({"function": function})
        match self.tool_choice:
            case NamedToolChoice(namespace=space, name=name):
                choice = ToolChoice("required", [_qualify_tool_name(space, name)], parallel=False)
            case AllowedToolNames(mode=mode, tools=allowed):
                choice = ToolChoice(
                    mode, [_qualify_tool_name(t.namespace, t.name) for t in allowed], self.parallel_tool_calls
                )
            case mode:
                choice = ToolChoice(mode, None, self.parallel_tool_calls)
        variables = {"reasoning_effort": self.reasoning.effort} | self.chat_template_kwargs
        return Chat(self._build_messages(), tools, choice, self.response_schema, template_kwargs=variables)

    def _build_messages(self) -> list[Json]:
        """One turn of the assistant's is a run of items: its reasoning, its message and its calls."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items: list[Any] = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for from_assistant, run in groupby(items, _is_from_assistant):
            if from_assistant:
                messages.append(_build_assistant_message(run))
            else:
                messages += map(_build_input_message, run)
        return messages

    def sampling_kwargs(self) -> Json:
        scored = "message.output_text.logprobs" in self.include or self.top_logprobs
        logprobs = (self.top_logprobs or 0) if scored else None
        return super().sampling_kwargs() | {"max_tokens": self.max_output_tokens, "logprobs": logprobs}

    def structured_output_fields(self) -> dict[str, Json]:
        return super().structured_output_fields() | to_structured_outputs(
            "text", self.text.format.type, self.response_schema
        )

    def error_field_names(self) -> dict[str, str]:
        names = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs", "prompt": "input", "messages": "input"}
        return super().error_field_names() | names


def _is_from_assistant(item: MessageItem | ReasoningItem | ToolCallItem | ToolOutputItem) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, ToolOutputItem)


def _build_assistant_message(items: Iterable[MessageItem | ReasoningItem | ToolCallItem]) -> Json:
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    for item in items:
        if isinstance(item, ToolCallItem):
            arguments = item.arguments if item.type == "function_call" else to_json({"input": item.input})
            function = {"name": _qualify_tool_name(item.namespace, item.name), "arguments": arguments}
            calls.append({"id": item.call_id, "type": "function", "function": function})
        elif isinstance(item, MessageItem):
            texts.append(_join_text(item.content))
        else:
            thoughts.append(
                _join_text(item.content) or decode_reasoning(item.encrypted_content) or _join_text(item.summary)
            )
    turn: Json = {"role": "assistant", "content": "\n\n".join(filter(None, texts))}
    if thoughts:
        turn["reasoning"] = "\n\n".join(filter(None, thoughts))
    if calls:
        turn["tool_calls"] = calls
    return turn


def _build_input_message(item: MessageItem | ToolOutputItem) -> Json:
    if isinstance(item, ToolOutputItem):
        return {"role": "tool", "tool_call_id": item.call_id, "content": _join_text(item.output)}
    return {"role": item.role, "content": _join_text(item.content)}


def _qualify_tool_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _join_text(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n\n".join(part.text for part in content)
