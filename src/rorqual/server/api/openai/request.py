"""The bodies of OpenAI's completions and chat completions, and of vLLM's routes for tokens."""

# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rorqual.errors import RequestError
from rorqual.server.api.base import (
    MAX_N,
    Body,
    ByType,
    Conversation,
    GenerationBody,
    Items,
    Object,
    Parts,
    Settings,
    Verbatim,
)
from rorqual.text.chat.conversation import Chat, Json, ToolChoice

OPENAI_IDLE = {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
OPENAI_IDLE |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class PlainFormat(Settings):
    type: Literal["text", "json_object"]


class JsonSchema(Settings):
    name: str = ""
    description: str | None = None
    schema_: Json = Field({}, alias="schema")
    strict: bool | None = None  # it is enforced either way

    @property
    def described(self) -> Json:
        """The schema is all that a prompt shows of a format, so the format's description joins it."""
        own = self.schema_.get("description")
        if not self.description or self.description == own:
            return self.schema_
        return self.schema_ | {"description": f"{self.description}\n\n{own}" if own else self.description}


class SchemaFormat(Object):
    type: Literal["json_schema"]
    json_schema: JsonSchema


def output_form(field: str, kind: str, schema: Json | None) -> dict[str, Json]:
    return {} if kind == "text" else {field: {"json_object": True} if schema is None else {"json": schema}}


class OpenAiBody(GenerationBody):
    idle: ClassVar = OPENAI_IDLE | {"prediction", "parallel_tool_calls", "guided_decoding_backend"}
    off: ClassVar = {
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
    stop: str | Items[str] | None = None
    include_stop_str_in_output: bool | None = None
    prompt_logprobs: int | None = None
    response_format: ByType[PlainFormat | SchemaFormat] = PlainFormat(type="text")
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    @property
    def response_schema(self) -> Json | None:
        return self.response_format.json_schema.described if isinstance(self.response_format, SchemaFormat) else None

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of is not supported, unless it equals n: leave it out", "best_of")

    def output_forms(self) -> dict[str, Json]:
        guided = {kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")}
        forms = {f"guided_{kind}": {kind: value} for kind, value in guided.items() if value is not None}
        return (
            super().output_forms()
            | forms
            | output_form("response_format", self.response_format.type, self.response_schema)
        )


class CompletionBody(OpenAiBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def prompt_only(self) -> bool:
        """Then the engine draws one token, which no reply shows."""
        return self.echo and self.max_tokens == 0

    def sampling_options(self) -> Json:
        options = super().sampling_options()
        if self.echo and self.prompt_logprobs is None:
            options["prompt_logprobs"] = self.logprobs
        return options | ({"max_tokens": 1} if self.prompt_only else {})


class TextPart(Object):
    type: Literal["text"]
    text: str


class RefusalPart(Object):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Function(Verbatim):
    name: str
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class Tool(Object):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Object):
    name: str
    arguments: str | Json = ""


class ToolCall(Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Verbatim):
    """Other keys, such as `name`, go to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]
    content: str | Parts[ByType[TextPart | RefusalPart]] | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    tools: Items[Tool] = []
    prefix: bool = False
    function_call: None = None
    audio: None = None

    def plain(self) -> Json:
        if self.refusal and not self.content:
            return self.given | {"content": self.refusal}
        if isinstance(self.content, list):
            return self.given | {"content": [{"type": "text", "text": part.text} for part in self.content]}
        return self.given


class Allowed(Object):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Thinking(Settings):
    """As DeepSeek's and Anthropic's APIs have it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


def thinking_budget(thinking: Thinking | None) -> Json:
    return {"thinking_token_budget": thinking.budget_tokens} if thinking else {}


def thinking_variables(thinking: Thinking | None, effort: str | int | None) -> Json:
    given = {"thinking": thinking and thinking.type != "disabled", "reasoning_effort": effort}
    return {name: value for name, value in given.items() if value is not None}


class OpenAiConversation(Conversation):
    messages: Items[ChatMessage]
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | int | None = None
    thinking: Thinking | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self, response_schema: Json | None = None) -> Chat:
        match self.tool_choice:
            case Tool(function=function):
                choice = ToolChoice("required", [function.name], parallel=False)
            case AllowedTools(allowed_tools=allowed):
                choice = ToolChoice(allowed.mode, [t.function.name for t in allowed.tools], self.parallel_tool_calls)
            case mode:
                choice = ToolChoice(mode, None, self.parallel_tool_calls)
        return Chat(
            [message.plain() for message in self.messages],
            [{"function": tool.function.given} for tool in self.tools],
            choice,
            response_schema,
            self.add_generation_prompt,
            self.continue_final_message,
            thinking_variables(self.thinking, self.reasoning_effort) | self.chat_template_kwargs,
        )


class ChatBody(OpenAiConversation, OpenAiBody):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    def chat(self, response_schema: Json | None = None) -> Chat:
        return super().chat(self.response_schema)

    def sampling_options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs=true", "top_logprobs")
        return (thinking_budget(self.thinking) | super().sampling_options()) | {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    def own_names(self) -> dict[str, str]:
        limit = {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
        return super().own_names() | limit | {"logprobs": "top_logprobs", "prompt": "messages"}


class TokenizeBody(OpenAiConversation):
    """Either `prompt` or `messages`."""

    idle: ClassVar = OPENAI_IDLE

    prompt: str | None = None
    messages: Items[ChatMessage] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if (self.prompt is None) == ("messages" not in self.model_fields_set):
            raise RequestError("give either prompt or messages", "prompt")
        if self.prompt is None and self.add_special_tokens:
            raise RequestError("add_special_tokens is for a prompt: messages get theirs anyway", "add_special_tokens")
        for name in ("tools", "chat_template_kwargs") if self.prompt is not None else ():
            if getattr(self, name):
                raise RequestError(f"{name} is for messages, and not for a prompt", name)


class DetokenizeBody(Body):
    tokens: Items[Annotated[int, Field(ge=0)]]
