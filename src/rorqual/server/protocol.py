"""Request bodies. Types are checked here, and ranges by `SamplingParams`."""

from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rorqual.engine.sampling_params import SamplingParams
from rorqual.errors import RequestError

# Fields that cannot change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "request_id"),
}
# Fields of features that rorqual lacks, with the values that leave each feature off. Any other field is refused.
_OFF: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "suffix": [""],
    "best_of": [1],
    "use_beam_search": [False],
    "length_penalty": [1],
    "bad_words": [[]],
    "priority": [0],
    "spaces_between_special_tokens": [True],
}

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]  # a long list of the wrong type costs one error, not one an item


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class TextPart(_Object):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise ValueError(f"only text parts are supported, not images or other media ({part['type']!r:.40})")
        return part


class ChatMessage(_Object):
    """Other keys, such as `name`, go to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[TextPart] | None = None


class GenerationBody(_Object):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    logit_bias: dict[str, float] = {}

    # These go to `SamplingParams` as they are.
    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | _List[str] | None = None
    stop_token_ids: _List[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED and value not in _OFF.get(name, []):
                raise RequestError(f"the field {name[:100]!r} is not supported: leave it out", name[:100])

    def sampling_options(self) -> dict[str, Any]:
        """The `SamplingParams` keywords that this body sets."""
        given = self.model_fields_set & GenerationBody.model_fields.keys()
        options = {field.name: getattr(self, field.name) for field in fields(SamplingParams) if field.name in given}
        try:
            return options | {"logit_bias": {int(token): bias for token, bias in self.logit_bias.items()}}
        except ValueError:
            raise RequestError("the keys of logit_bias must be token ids", "logit_bias") from None


class CompletionBody(GenerationBody):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def prompt_only(self) -> bool:
        return self.echo and self.max_tokens == 0

    def sampling_options(self) -> dict[str, Any]:
        options = super().sampling_options() | {"logprobs": self.logprobs}
        if self.echo and self.prompt_logprobs is None:
            options["prompt_logprobs"] = self.logprobs
        return options | ({"max_tokens": 1} if self.prompt_only else {})


class ChatBody(GenerationBody):
    messages: _List[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if any((message.model_extra or {}).get("tool_calls") for message in self.messages):
            raise RequestError("tool_calls in messages are not supported", "messages")

    def sampling_options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs=true", "top_logprobs")
        return super().sampling_options() | {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
