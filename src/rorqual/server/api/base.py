"""What the bodies of all routes share. Types are checked here, and ranges by `SamplingParams`."""

import base64
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import fields
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler, PrivateAttr, model_validator

from rorqual.errors import RequestError
from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor
from rorqual.frontend.sampling_params import SamplingParams
from rorqual.scheduler.messages import TokenLogprobs
from rorqual.server.http.encoding import encode_raw
from rorqual.server.http.errors import ErrorResponse
from rorqual.text.chat.conversation import Chat, Json
from rorqual.text.tokenizer import Tokenizer

MAX_N = 128

_REASONING_PREFIX = "rorqual:"
_SAMPLING_PARAM_TYPES: dict[str, Any] = {field.name: field.type for field in fields(SamplingParams)}


def _reject_media(part: Any) -> Any:
    if isinstance(part, dict) and re.search("image|audio|video|file", str(part.get("type"))):
        raise ValueError(f"only text is supported, not images, files or other media ({part['type']!r:.40})")
    return part


_Item = TypeVar("_Item")
FailFastList = Annotated[
    list[_Item], Field(fail_fast=True)
]  # a long list of the wrong type costs one error, not one an item
TaggedUnion = Annotated[_Item, Field(discriminator="type")]
ContentParts = FailFastList[Annotated[_Item, BeforeValidator(_reject_media)]]


class ApiObject(BaseModel):
    """`null` means absent."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> Json:
        schema = handler(core)
        own = handler.resolve_ref_schema(schema)
        for name, field in own["properties"].items():
            if name not in own.get("required", ()) and {"type": "null"} not in field.get("anyOf", ()):
                own["properties"][name] = {"anyOf": [field, {"type": "null"}]}
        if own.get("additionalProperties") is False:
            own["additionalProperties"] = {"type": "null"}
        return schema


class StrictObject(ApiObject):
    """An unknown key could change the answer, so it is refused."""

    model_config = ConfigDict(extra="forbid")


class VerbatimObject(ApiObject):
    """It goes into a prompt, where even the order of its keys counts."""

    _raw: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_raw(cls, data: Any, handler: Any) -> Self:
        checked: Self = handler(data)
        checked._raw = data
        return checked

    @property
    def raw(self) -> Json:
        return self._raw


class BaseRequest(ApiObject):
    """A field that is not declared is refused, unless one of these two has it."""

    ignored_fields: ClassVar[set[str]] = set()  # fields that cannot change an answer
    unsupported_fields: ClassVar[
        dict[str, list[Any]]
    ] = {}  # features that rorqual lacks, with the values that leave each off

    model: str | None = None

    def check_supported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in self.ignored_fields and value not in self.unsupported_fields.get(name, []):
                raise RequestError(f"the field {name[:100]!r} is not supported: leave it out", name[:100])

    def error_field_names(self) -> dict[str, str]:
        """What the caller calls the fields that the engine may blame."""
        return {}

    def rename_error_fields(self, error: RequestError) -> RequestError:
        name = self.error_field_names().get(field := error.field or "")
        if name is None:
            return error
        message = str(error)
        renamed = name + message.removeprefix(field) if message.startswith(field) else message
        return RequestError(renamed if name in renamed else f"{name}: {renamed}", name)

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> Json:
        schema = super().__get_pydantic_json_schema__(core, handler)
        own = handler.resolve_ref_schema(schema)
        properties, own["additionalProperties"] = own["properties"], {"type": "null"}
        for name in properties.keys() & _SAMPLING_PARAM_TYPES.keys() - {"n", "logprobs", "logit_bias", "max_tokens"}:
            ranged = msgspec.json.schema(_SAMPLING_PARAM_TYPES[name] | None)
            properties[name] = properties[name] if "$defs" in ranged else ranged
        properties |= {
            name: {"description": "Has no effect."} for name in sorted(cls.ignored_fields - properties.keys())
        }
        properties |= {
            name: {"enum": [*values, None]} for name, values in cls.unsupported_fields.items() if name not in properties
        }
        return schema


class GenerationRequest(BaseRequest):
    """Every route that generates takes these, which go to `SamplingParams` as they are."""

    clamps_max_tokens: ClassVar[bool] = False  # whether a token limit beyond the context is lowered, and not refused

    stream: bool = False
    cache_salt: str | None = None
    logit_bias: dict[str, float] = {}
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop_token_ids: FailFastList[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: Json | None = None
    thinking_token_budget: int | None = None

    def sampling_kwargs(self) -> Json:
        """The `SamplingParams` keywords that this body sets."""
        given = self.model_fields_set & type(self).model_fields.keys() & _SAMPLING_PARAM_TYPES.keys()
        options = {name: getattr(self, name) for name in given}
        forms = self.structured_output_fields()
        if len(forms) > 1:
            raise RequestError(f"{' and '.join(forms)} cannot be used together", list(forms)[-1])
        options["structured_outputs"] = next(iter(forms.values()), None)
        try:
            return options | {"logit_bias": {int(token): bias for token, bias in self.logit_bias.items()}}
        except ValueError:
            raise RequestError("the keys of logit_bias must be token ids", "logit_bias") from None

    def structured_output_fields(self) -> dict[str, Json]:
        """By field, what each of those that constrain the answer asks for, as `structured_outputs` would say it."""
        return {} if self.structured_outputs is None else {"structured_outputs": self.structured_outputs}

    def error_field_names(self) -> dict[str, str]:
        forms = [name for name in self.structured_output_fields() if name != "structured_outputs"]
        return {"structured_outputs": forms[0]} if forms else {}


class ConversationRequest(BaseRequest):
    chat_template_kwargs: Json = {}

    @abstractmethod
    def to_chat(self) -> Chat: ...


def encode_reasoning(reasoning: str) -> str:
    """For the opaque fields in which clients send reasoning back. It is encoded, and not encrypted."""
    return _REASONING_PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(opaque: str) -> str:
    """Empty if another server wrote it."""
    try:
        return (
            base64.b64decode(opaque[len(_REASONING_PREFIX) :]).decode() if opaque.startswith(_REASONING_PREFIX) else ""
        )
    except ValueError:
        return ""


def random_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class ResponseBuilder(ABC):
    """Everything that one HTTP request gets back, whole or as events. A subclass words it for one route."""

    id_prefix: str
    keep_alive_event = b""  # what a stream may send while it has nothing to say
    stream_terminator = b""

    def __init__(
        self, body: GenerationRequest, requests: list[Request], model: str, tokenizer: Tokenizer | None
    ) -> None:
        self.api_request = body
        self.engine_requests = requests
        self._tokenizer = tokenizer
        self._id, self._created, self._model_name = random_id(self.id_prefix), int(time.time()), model
        self._started_choices: set[OutputProcessor] = set()
        self._num_prompt_tokens = sum(len(request.prompt.token_ids) for request in requests)
        self._num_output_tokens = self._num_reasoning_tokens = 0  # of what has been worded

    @abstractmethod
    def encode_full_response(self) -> Iterator[bytes]:
        """The JSON of the finished answer, in pieces that are encoded as they are asked for."""

    @abstractmethod
    def build_events(self, choice: OutputProcessor, new: ChoiceOutput) -> list[Json]: ...

    @abstractmethod
    def build_final_events(self) -> list[Json]: ...

    @abstractmethod
    def build_error_events(self, error: ErrorResponse) -> list[Json]:
        """The events that end a stream in place of `last_events`."""

    def needs_thread(self, choice: OutputProcessor) -> bool:
        """Whether this choice's next events take time in proportion to its prompt."""
        return False

    @property
    def _num_cached_tokens(self) -> int:
        """For a route with one prompt."""
        return self.engine_requests[0].choices[0].num_cached_tokens

    def _record_output(self, choice: OutputProcessor, reply: ChoiceOutput) -> None:
        self._started_choices.add(choice)
        self._num_output_tokens += len(reply.token_ids)
        self._num_reasoning_tokens += reply.num_reasoning_tokens

    def _token_text(self, token: int) -> str:
        return _token_text_and_bytes(self._tokenizer, token)[0] if self._tokenizer else f"token_id:{token}"

    def _encode_logprobs(self, at: TokenLogprobs) -> msgspec.Raw:
        top = [
            self._build_logprob_entry(token, logprob)
            for token, logprob in zip(at.top_token_ids, at.top_logprobs, strict=True)
        ]
        return encode_raw(self._build_logprob_entry(at.token_id, at.logprob) | {"top_logprobs": top})

    def _build_logprob_entry(self, token: int, logprob: float) -> Json:
        data = _token_text_and_bytes(self._tokenizer, token)[1] if self._tokenizer else None
        return {"token": self._token_text(token), "logprob": max(logprob, MIN_LOGPROB), "bytes": data}


MIN_LOGPROB = -9999.0  # JSON has no -inf


@lru_cache(maxsize=1 << 15)
def _token_text_and_bytes(tokenizer: Tokenizer, token: int) -> tuple[str, tuple[int, ...]]:
    """A token's spelling and bytes. The alternatives at different positions are mostly the same common tokens."""
    data = tokenizer.token_bytes(token)
    if not tokenizer.has_token(token):
        return f"token_id:{token}", tuple(data)
    try:
        return data.decode(), tuple(data)
    except UnicodeDecodeError:  # parts of characters must stay distinct, since they are keys of top_logprobs
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), tuple(data)
