"""What the bodies of all routes share. Types are checked here, and ranges by `SamplingParams`."""

import re
from abc import abstractmethod
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler, PrivateAttr, model_validator

from rorqual.errors import RequestError
from rorqual.frontend.sampling_params import SamplingParams
from rorqual.text.chat.conversation import Chat, Json

MAX_N = 128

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
