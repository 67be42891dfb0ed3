"""What a caller may ask of one request."""

import reprlib
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rorqual.errors import RequestError

# Every range is closed at both ends, so that no value overflows on the device. NaN is in none of them.
_Size = Annotated[int, Meta(ge=0, lt=2**31)]
_SizeOrAll = Annotated[int, Meta(ge=-1, lt=2**31)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=4096)]
_CONSTRAINT_FIELDS = "json", "json_object", "regex", "choice", "grammar"


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form of a reply's answer. Exactly one of the first five is given. Names are vLLM's."""

    json: dict[str, Any] | str | None = None  # a schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None  # llguidance's Lark, or GBNF
    disable_any_whitespace: bool = False  # the rest are for JSON
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            given = getattr(self, field.name)
            try:
                setattr(self, field.name, msgspec.convert(given, field.type))
            except msgspec.ValidationError as error:
                message = f"structured_outputs.{field.name}={reprlib.repr(given)} is invalid: {error}"
                raise RequestError(message, "structured_outputs") from None
        given = [name for name in _CONSTRAINT_FIELDS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            message = (
                f"structured_outputs needs exactly one of {', '.join(_CONSTRAINT_FIELDS)}, and has {given or 'none'}"
            )
            raise RequestError(message, "structured_outputs")

    @property
    def constraint(self) -> tuple[str, Any]:
        """The name and value of its form."""
        return next(
            (name, getattr(self, name)) for name in _CONSTRAINT_FIELDS if getattr(self, name) not in (None, False)
        )


@dataclass(kw_only=True)
class SamplingParams:
    """Names and defaults are vLLM's. An invalid value raises `RequestError`, which is a `ValueError`."""

    n: Annotated[int, Meta(ge=1, le=16384)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0  # 0 is greedy
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0  # 0 and -1 are off
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[_Size, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None  # None and -1 leave it to the engine
    max_tokens: Annotated[int, Meta(ge=1)] | None = 16  # None: until the context is full
    min_tokens: _Size = 0
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=256)] | None = None
    stop_token_ids: list[_Size] | None = None
    ignore_eos: bool = False
    logprobs: _SizeOrAll | None = None  # -1 is the whole vocabulary
    prompt_logprobs: _SizeOrAll | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None  # or a dict of its fields
    thinking_token_budget: _SizeOrAll | None = None  # None and -1 set no limit

    def __post_init__(self) -> None:
        self.structured_outputs = _parse_structured_outputs(self.structured_outputs)
        for field in fields(self):
            given = getattr(self, field.name)
            try:
                setattr(
                    self, field.name, msgspec.convert(_to_builtin(given), field.type, str_keys=_has_text_keys(given))
                )
            except msgspec.ValidationError as error:
                raise RequestError(f"{field.name}={reprlib.repr(given)} is invalid: {error}", field.name) from None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}", "min_tokens")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def _parse_structured_outputs(given: Any) -> Any:
    """A dict is read, and an object is copied, which checks it again."""
    if isinstance(given, StructuredOutputsParams):
        return replace(given)
    if not isinstance(given, dict):
        return given
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() - {field.name for field in fields(StructuredOutputsParams)}:
        raise RequestError(f"structured_outputs has no field {reprlib.repr(name)}", "structured_outputs")
    return StructuredOutputsParams(**given)


def _to_builtin(value: Any) -> Any:
    """NumPy's and torch's numbers become Python's."""
    if isinstance(value, dict):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _has_text_keys(value: Any) -> bool:
    """As a logit_bias has when it comes from JSON."""
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)
