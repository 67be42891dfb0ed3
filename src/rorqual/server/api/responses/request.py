"""The body of OpenAI's Responses API, which becomes a chat. Nothing is stored, so it holds the whole history."""

# ruff: noqa: RUF012

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from rorqual.errors import RequestError
from rorqual.server.api.base import (
    ByType,
    Conversation,
    GenerationBody,
    Items,
    Object,
    Parts,
    Settings,
    Verbatim,
    unseal,
)
from rorqual.server.api.openai.request import (
    OPENAI_IDLE,
    Effort,
    Function,
    JsonSchema,
    PlainFormat,
    RefusalPart,
    output_form,
)
from rorqual.text.chat.conversation import Chat, Json, ToolChoice, to_json

_FREE_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_MAX_REPEATED = 1 << 25  # characters that namespaces add to their tools: about eight times the longest context


class Text(Object):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Content = str | Parts[ByType[Text | RefusalPart]]


class MessageItem(Object):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Object):
    type: Literal["reasoning"]
    content: Parts[Text] = []
    summary: Parts[Text] = []
    encrypted_content: str = ""


class CallItem(Object):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class OutputItem(Object):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class FunctionTool(Function):
    type: Literal["function"]

    def function(self) -> Json:
        return {key: value for key, value in self.given.items() if key in Function.model_fields and value is not None}


class FreeFormat(Object):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(Verbatim):
    """Its input is free text. The model sees a function of one string."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: FreeFormat = FreeFormat(type="text")

    def function(self) -> Json:
        grammar = f"\n\nThe input follows this {self.format.syntax} grammar:\n{self.format.definition}"
        description = self.description + (grammar if self.format.type == "grammar" else "")
        return {"name": self.name, "description": description, "parameters": _FREE_INPUT}


class Namespace(Verbatim):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[ByType[FunctionTool | CustomTool]]


class CachedSearch(Object):
    """Codex offers it unasked. It may search only what the server has cached, which is nothing."""

    type: Literal["web_search"]
    external_web_access: Literal[False]

    @model_validator(mode="before")
    @classmethod
    def _refuse_live_search(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("external_web_access") is not False:
            raise ValueError('web_search is not supported (in Codex, set web_search = "disabled")')
        return tool


class NamedTool(Verbatim):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedNames(Verbatim):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


class Reasoning(Settings):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class NamedSchema(JsonSchema):
    type: Literal["json_schema"]


class TextSettings(Settings):
    format: ByType[PlainFormat | NamedSchema] = PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


def _typed(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


class ResponsesBody(Conversation, GenerationBody):
    idle: ClassVar = OPENAI_IDLE | {"client_metadata", "stream_options", "max_tool_calls"}
    off: ClassVar = {"background": [False], "truncation": ["disabled"], "context_management": [[]], "priority": [0]}

    input: str | Items[Annotated[ByType[MessageItem | ReasoningItem | CallItem | OutputItem], BeforeValidator(_typed)]]
    instructions: str | None = None
    tools: Items[ByType[FunctionTool | CustomTool | Namespace | CachedSearch]] = []
    tool_choice: Literal["none", "auto", "required"] | ByType[NamedTool | AllowedNames] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextSettings = TextSettings()
    max_output_tokens: int | None = None
    stop: str | Items[str] | None = None
    include: Items[str] = []
    top_logprobs: int | None = None
    metadata: dict[str, str] = Field({})

    @property
    def response_schema(self) -> Json | None:
        return self.text.format.described if isinstance(self.text.format, NamedSchema) else None

    def refuse_unsupported(self) -> None:
        for name in {"previous_response_id", "conversation"} & (self.model_extra or {}).keys():
            raise RequestError(f"{name} is not supported, as nothing is stored: send the whole history as input", name)
        spaces = [tool for tool in self.tools if isinstance(tool, Namespace)]
        if sum((len(space.name) + len(space.description)) * len(space.tools) for space in spaces) > _MAX_REPEATED:
            cause = "a namespace's name and description are repeated in each of its tools"
            raise RequestError(f"tools are too long: {cause}, which makes over {_MAX_REPEATED} characters", "tools")
        super().refuse_unsupported()

    def callable_tools(self) -> Iterator[tuple[str, Namespace | None, FunctionTool | CustomTool]]:
        """Each with the name by which the model knows it."""
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from ((_full_name(tool.name, inner.name), tool, inner) for inner in tool.tools)
            elif not isinstance(tool, CachedSearch):
                yield tool.name, None, tool

    def chat(self) -> Chat:
        tools = []
        for name, namespace, tool in self.callable_tools():
            function = tool.function() | {"name": name}
            if namespace and namespace.description:
                function["description"] = f"{namespace.description}\n{function.get('description', '')}"
            tools.append({"function": function})
        match self.tool_choice:
            case NamedTool(namespace=space, name=name):
                choice = ToolChoice("required", [_full_name(space, name)], parallel=False)
            case AllowedNames(mode=mode, tools=allowed):
                choice = ToolChoice(mode, [_full_name(t.namespace, t.name) for t in allowed], self.parallel_tool_calls)
            case mode:
                choice = ToolChoice(mode, None, self.parallel_tool_calls)
        variables = {"reasoning_effort": self.reasoning.effort} | self.chat_template_kwargs
        return Chat(self._messages(), tools, choice, self.response_schema, variables=variables)

    def _messages(self) -> list[Json]:
        """One turn of the assistant's is a run of items: its reasoning, its message and its calls."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items: list[Any] = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for from_assistant, run in groupby(items, _is_assistants):
            if from_assistant:
                messages.append(_assistant_turn(run))
            else:
                messages += map(_other_turn, run)
        return messages

    def sampling_options(self) -> Json:
        scored = "message.output_text.logprobs" in self.include or self.top_logprobs
        logprobs = (self.top_logprobs or 0) if scored else None
        return super().sampling_options() | {"max_tokens": self.max_output_tokens, "logprobs": logprobs}

    def output_forms(self) -> dict[str, Json]:
        return super().output_forms() | output_form("text", self.text.format.type, self.response_schema)

    def own_names(self) -> dict[str, str]:
        names = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs", "prompt": "input", "messages": "input"}
        return super().own_names() | names


def _is_assistants(item: MessageItem | ReasoningItem | CallItem | OutputItem) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, OutputItem)


def _assistant_turn(items: Iterable[MessageItem | ReasoningItem | CallItem]) -> Json:
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    for item in items:
        if isinstance(item, CallItem):
            arguments = item.arguments if item.type == "function_call" else to_json({"input": item.input})
            function = {"name": _full_name(item.namespace, item.name), "arguments": arguments}
            calls.append({"id": item.call_id, "type": "function", "function": function})
        elif isinstance(item, MessageItem):
            texts.append(_text(item.content))
        else:
            thoughts.append(_text(item.content) or unseal(item.encrypted_content) or _text(item.summary))
    turn: Json = {"role": "assistant", "content": "\n\n".join(filter(None, texts))}
    if thoughts:
        turn["reasoning"] = "\n\n".join(filter(None, thoughts))
    if calls:
        turn["tool_calls"] = calls
    return turn


def _other_turn(item: MessageItem | OutputItem) -> Json:
    if isinstance(item, OutputItem):
        return {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)}
    return {"role": item.role, "content": _text(item.content)}


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _text(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n\n".join(part.text for part in content)
