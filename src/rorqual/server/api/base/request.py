"""The pydantic base classes of all request bodies.

Pydantic checks the types of the fields, and `SamplingParams` checks their ranges. The fields of these models are the
wire format, and their docstrings appear in the OpenAPI document.
"""

import re
from abc import abstractmethod
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler, PrivateAttr, model_validator

from rorqual.errors import RequestError
from rorqual.frontend.sampling_params import SamplingParams
from rorqual.text.chat.conversation import Chat, Json

_SAMPLING_PARAM_TYPES: dict[str, Any] = {field.name: field.type for field in fields(SamplingParams)}
# The APIs give these fields other types or ranges than `SamplingParams` does.
_REDEFINED_SAMPLING_PARAMS = {"n", "logprobs", "logit_bias", "max_tokens"}


def _reject_media(part: Any) -> Any:
    if isinstance(part, dict) and re.search("image|audio|video|file", str(part.get("type"))):
        raise ValueError(f"only text is supported, not images, files or other media ({part['type']!r:.40})")
    return part


_Item = TypeVar("_Item")
# Validation stops at the first bad item, so a long list of the wrong type produces a single error.
FailFastList = Annotated[list[_Item], Field(fail_fast=True)]
# The `type` field selects the member of the union.
TaggedUnion = Annotated[_Item, Field(discriminator="type")]
# A message's content may be a list of parts. Images and other media get an error that says they are unsupported.
ContentParts = FailFastList[Annotated[_Item, BeforeValidator(_reject_media)]]


class ApiObject(BaseModel):
    """A JSON object in a request. A field whose value is `null` counts as absent."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> Json:
        """Makes the OpenAPI schema allow `null` wherever a field may be absent."""
        schema_or_ref = handler(core_schema)
        schema = handler.resolve_ref_schema(schema_or_ref)
        properties = schema["properties"]

        for name, field_schema in properties.items():
            is_required = name in schema.get("required", ())
            is_nullable = {"type": "null"} in field_schema.get("anyOf", ())
            if not is_required and not is_nullable:
                properties[name] = {"anyOf": [field_schema, {"type": "null"}]}
        if schema.get("additionalProperties") is False:
            schema["additionalProperties"] = {"type": "null"}
        return schema_or_ref


class StrictObject(ApiObject):
    """An object of settings. It rejects unknown keys, because ignoring one could change the output."""

    model_config = ConfigDict(extra="forbid")


class VerbatimObject(ApiObject):
    """An object that keeps its original JSON, since even the order of its keys matters in a prompt or an echo."""

    _raw: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_raw(cls, data: Any, handler: Any) -> Self:
        validated: Self = handler(data)
        validated._raw = data
        return validated

    @property
    def raw(self) -> Json:
        return self._raw


class BaseRequest(ApiObject):
    """A request body. An undeclared field is rejected, unless `ignored_fields` or `unsupported_fields` allows it."""

    # These fields cannot change the output, so any value is accepted.
    ignored_fields: ClassVar[set[str]] = set()
    # These fields enable features that rorqual lacks. Each is accepted only with a listed value, which means "off".
    unsupported_fields: ClassVar[dict[str, list[Any]]] = {}

    model: str | None = None

    def check_supported(self) -> None:
        """Raises `RequestError` if the request asks for something that the server cannot do."""
        for name, value in (self.model_extra or {}).items():
            if name not in self.ignored_fields and value not in self.unsupported_fields.get(name, []):
                raise RequestError(f"the field {name[:100]!r} is not supported: leave it out", name[:100])

    def error_field_names(self) -> dict[str, str]:
        """Maps the engine's name for a field to this API's name, wherever the two differ."""
        return {}

    def rename_error_fields(self, error: RequestError) -> RequestError:
        """Rewrites an error from the engine so that it names the field that the client sent."""
        engine_name = error.field or ""
        api_name = self.error_field_names().get(engine_name)
        if api_name is None:
            return error

        message = str(error)
        if message.startswith(engine_name):
            message = api_name + message.removeprefix(engine_name)
        if api_name not in message:
            message = f"{api_name}: {message}"
        return RequestError(message, api_name)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> Json:
        """Extends the OpenAPI schema with the checks that run after pydantic: sampling ranges and undeclared fields."""
        schema_or_ref = super().__get_pydantic_json_schema__(core_schema, handler)
        schema = handler.resolve_ref_schema(schema_or_ref)
        schema["additionalProperties"] = {"type": "null"}
        properties = schema["properties"]

        sampling_fields = properties.keys() & _SAMPLING_PARAM_TYPES.keys()
        for name in sampling_fields - _REDEFINED_SAMPLING_PARAMS:
            schema_with_range = msgspec.json.schema(_SAMPLING_PARAM_TYPES[name] | None)
            # References to `$defs` would not resolve inside the OpenAPI document.
            if "$defs" not in schema_with_range:
                properties[name] = schema_with_range

        for name in sorted(cls.ignored_fields):
            properties.setdefault(name, {"description": "Has no effect."})
        for name, off_values in cls.unsupported_fields.items():
            properties.setdefault(name, {"enum": [*off_values, None]})
        return schema_or_ref


class GenerationRequest(BaseRequest):
    """The fields that every generating route accepts. Those that `SamplingParams` also has are passed on to it."""

    # If this is set, a `max_tokens` that exceeds the context is lowered instead of rejected.
    clamps_max_tokens: ClassVar[bool] = False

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
        """Returns the `SamplingParams` keywords that this request sets."""
        sent_fields = self.model_fields_set & type(self).model_fields.keys()
        kwargs = {name: getattr(self, name) for name in sent_fields & _SAMPLING_PARAM_TYPES.keys()}

        constraints = self.structured_output_fields()
        if len(constraints) > 1:
            names = list(constraints)
            raise RequestError(f"{' and '.join(names)} cannot be used together", names[-1])
        kwargs["structured_outputs"] = next(iter(constraints.values()), None)

        try:
            kwargs["logit_bias"] = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("the keys of logit_bias must be token ids", "logit_bias") from None
        return kwargs

    def structured_output_fields(self) -> dict[str, Json]:
        """Maps each field that constrains the output to the equivalent value of `structured_outputs`."""
        if self.structured_outputs is None:
            return {}
        return {"structured_outputs": self.structured_outputs}

    def error_field_names(self) -> dict[str, str]:
        for name in self.structured_output_fields():
            if name != "structured_outputs":
                return {"structured_outputs": name}
        return {}


class ConversationRequest(BaseRequest):
    """A request whose prompt is a conversation."""

    chat_template_kwargs: Json = {}

    @abstractmethod
    def to_chat(self) -> Chat:
        """Converts the conversation and its tools to the form that the chat formats render."""
