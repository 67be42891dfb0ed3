"""The pydantic base classes of the JSON objects in a request.

The fields of these models are the wire format, and their docstrings appear in the OpenAPI document.
"""

from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetJsonSchemaHandler, PrivateAttr, model_validator

from rorqual.text.chat.conversation import Json

_Item = TypeVar("_Item")
# Validation stops at the first bad item, so a long list of the wrong type produces a single error.
FailFastList = Annotated[list[_Item], Field(fail_fast=True)]
# The `type` field selects the member of the union.
TaggedUnion = Annotated[_Item, Field(discriminator="type")]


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
    """An object that rejects unknown keys, because every key in it changes the output."""

    model_config = ConfigDict(extra="forbid")


class SettingsObject(ApiObject):
    """A group of settings. The request treats an unknown key here as it treats an unknown field of its own."""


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
