"""The bodies of OpenAI's completions and chat completions, and of vLLM's routes for tokens."""

# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rorqual.errors import RequestError
from rorqual.server.api.base.request import (
    MAX_N,
    ApiObject,
    BaseRequest,
    ContentParts,
    ConversationRequest,
    FailFastList,
    GenerationRequest,
    StrictObject,
    TaggedUnion,
    VerbatimObject,
)
from rorqual.text.chat.conversation import Chat, Json, ToolChoice

OPENAI_IGNORED_FIELDS = {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
OPENAI_IGNORED_FIELDS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}


class StreamOptions(ApiObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class PlainResponseFormat(StrictObject):
    type: Literal["text", "json_object"]


class JsonSchema(StrictObject):
    name: str = ""
    description: str | None = None
    schema_: Json = Field({}, alias="schema")
    strict: bool | None = None  # it is enforced either way

    @property
    def schema_with_description(self) -> Json:
        """The schema is all that a prompt shows of a format, so the format's description joins it."""
        own = self.schema_.get("description")
        if not self.description or self.description == own:
            return self.schema_
        return self.schema_ | {"description": f"{self.description}\n\n{own}" if own else self.description}


class JsonSchemaResponseFormat(ApiObject):
    type: Literal["json_schema"]
    json_schema: JsonSchema


def to_structured_outputs(field: str, kind: str, schema: Json | None) -> dict[str, Json]:
    return {} if kind == "text" else {field: {"json_object": True} if schema is None else {"json": schema}}


class OpenAIGenerationRequest(GenerationRequest):
    ignored_fields: ClassVar = OPENAI_IGNORED_FIELDS | {"prediction", "parallel_tool_calls", "guided_decoding_backend"}
    unsupported_fields: ClassVar = {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "suffix": [""],
        "add_special_tokens": [False],
        "use_beam_search": [False],
        "length_penalty": [1],
        "bad_words": [[]],
        "priority": [0],
        "spaces_between_special_tokens": [True],
    }

    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    max_tokens: int | None = None
    stop: str | FailFastList[str] | None = None
    include_stop_str_in_output: bool | None = None
    prompt_logprobs: int | None = None
    response_format: TaggedUnion[PlainResponseFormat | JsonSchemaResponseFormat] = PlainResponseFormat(type="text")
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None

    @property
    def response_schema(self) -> Json | None:
        return (
            self.response_format.json_schema.schema_with_description
            if isinstance(self.response_format, JsonSchemaResponseFormat)
            else None
        )

    def check_supported(self) -> None:
        super().check_supported()
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported, unless it equals n: leave it out", "best_of")

    def structured_output_fields(self) -> dict[str, Json]:
        guided = {kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")}
        forms = {f"guided_{kind}": {kind: value} for kind, value in guided.items() if value is not None}
        return (
            super().structured_output_fields()
            | forms
            | to_structured_outputs("response_format", self.response_format.type, self.response_schema)
        )


class CompletionRequest(OpenAIGenerationRequest):
    prompt: str | FailFastList[int] | FailFastList[str] | FailFastList[FailFastList[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def is_prompt_only(self) -> bool:
        """Then the engine draws one token, which no reply shows."""
        return self.echo and self.max_tokens == 0

    def sampling_kwargs(self) -> Json:
        options = super().sampling_kwargs()
        if self.echo and self.prompt_logprobs is None:
            options["prompt_logprobs"] = self.logprobs
        return options | ({"max_tokens": 1} if self.is_prompt_only else {})


class TextPart(ApiObject):
    type: Literal["text"]
    text: str


class RefusalPart(ApiObject):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class FunctionDefinition(VerbatimObject):
    name: str
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class Tool(ApiObject):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionCall(ApiObject):
    name: str
    arguments: str | Json = ""


class ToolCall(ApiObject):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(VerbatimObject):
    """Other keys, such as `name`, go to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]
    content: str | ContentParts[TaggedUnion[TextPart | RefusalPart]] | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: FailFastList[ToolCall] = []
    tool_call_id: str = ""
    tools: FailFastList[Tool] = []
    prefix: bool = False
    function_call: None = None
    audio: None = None

    def to_message(self) -> Json:
        if self.refusal and not self.content:
            return self.raw | {"content": self.refusal}
        if isinstance(self.content, list):
            return self.raw | {"content": [{"type": "text", "text": part.text} for part in self.content]}
        return self.raw


class AllowedToolList(ApiObject):
    mode: Literal["auto", "required"]
    tools: FailFastList[Tool]


class AllowedToolsChoice(ApiObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedToolList


ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ThinkingConfig(StrictObject):
    """As DeepSeek's and Anthropic's APIs have it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


def thinking_sampling_kwargs(thinking: ThinkingConfig | None) -> Json:
    return {"thinking_token_budget": thinking.budget_tokens} if thinking else {}


def thinking_template_kwargs(thinking: ThinkingConfig | None, effort: str | int | None) -> Json:
    given = {"thinking": thinking and thinking.type != "disabled", "reasoning_effort": effort}
    return {name: value for name, value in given.items() if value is not None}


class OpenAIConversationRequest(ConversationRequest):
    messages: FailFastList[ChatMessage]
    tools: FailFastList[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | int | None = None
    thinking: ThinkingConfig | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def to_chat(self, response_schema: Json | None = None) -> Chat:
        match self.tool_choice:
            case Tool(function=function):
                choice = ToolChoice("required", [function.name], parallel=False)
            case AllowedToolsChoice(allowed_tools=allowed):
                choice = ToolChoice(allowed.mode, [t.function.name for t in allowed.tools], self.parallel_tool_calls)
            case mode:
                choice = ToolChoice(mode, None, self.parallel_tool_calls)
        return Chat(
            [message.to_message() for message in self.messages],
            [{"function": tool.function.raw} for tool in self.tools],
            choice,
            response_schema,
            self.add_generation_prompt,
            self.continue_final_message,
            thinking_template_kwargs(self.thinking, self.reasoning_effort) | self.chat_template_kwargs,
        )


class ChatCompletionRequest(OpenAIConversationRequest, OpenAIGenerationRequest):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    def to_chat(self, response_schema: Json | None = None) -> Chat:
        return super().to_chat(self.response_schema)

    def sampling_kwargs(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs=true", "top_logprobs")
        return (thinking_sampling_kwargs(self.thinking) | super().sampling_kwargs()) | {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    def error_field_names(self) -> dict[str, str]:
        limit = {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
        return super().error_field_names() | limit | {"logprobs": "top_logprobs", "prompt": "messages"}


class TokenizeRequest(OpenAIConversationRequest):
    """Either `prompt` or `messages`."""

    ignored_fields: ClassVar = OPENAI_IGNORED_FIELDS

    prompt: str | None = None
    messages: FailFastList[ChatMessage] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def check_supported(self) -> None:
        super().check_supported()
        if (self.prompt is None) == ("messages" not in self.model_fields_set):
            raise RequestError("give either prompt or messages", "prompt")
        if self.prompt is None and self.add_special_tokens:
            raise RequestError("add_special_tokens is for a prompt: messages get theirs anyway", "add_special_tokens")
        for name in ("tools", "chat_template_kwargs") if self.prompt is not None else ():
            if getattr(self, name):
                raise RequestError(f"{name} is for messages, and not for a prompt", name)


class DetokenizeRequest(BaseRequest):
    tokens: FailFastList[Annotated[int, Field(ge=0)]]
