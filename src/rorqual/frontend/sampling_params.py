"""The parameters of one request, with vLLM's names and defaults."""

import reprlib
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rorqual.errors import RequestError

# Every value that reaches the device is bounded at both ends, so that it cannot overflow there. NaN is in no range.
_NonNegativeInt = Annotated[int, Meta(ge=0, lt=2**31)]
_CountOrMinusOne = Annotated[int, Meta(ge=-1, lt=2**31)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_StopString = Annotated[str, Meta(min_length=1, max_length=4096)]

_CONSTRAINT_FIELDS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The structure that an output must have after any reasoning.

    Exactly one of `json`, `json_object`, `regex`, `choice` and `grammar` must be given. The other attributes apply only
    to JSON. An invalid value raises `RequestError`.

    Attributes:
        json: A JSON schema that the output satisfies, as a dict or as a string.
        json_object: True if the output is any JSON object.
        regex: A regular expression that the whole output matches.
        choice: Strings, of which the output is exactly one.
        grammar: A context-free grammar, in llguidance's dialect of Lark or in GBNF.
        disable_any_whitespace: Whether to forbid whitespace between JSON tokens. By default, up to 64 characters of it
            may appear in a row.
        disable_additional_properties: Whether an object that lists its properties has no others, unless its schema
            allows them explicitly.
        whitespace_pattern: A regular expression for the whitespace between JSON tokens.
    """

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            try:
                setattr(self, field.name, msgspec.convert(value, field.type))
            except msgspec.ValidationError as error:
                message = f"structured_outputs.{field.name}={reprlib.repr(value)} is invalid: {error}"
                raise RequestError(message, "structured_outputs") from None

        given = self._find_given_constraints()
        if len(given) != 1:
            expected = ", ".join(_CONSTRAINT_FIELDS)
            message = f"structured_outputs needs exactly one of {expected}, and has {given or 'none'}"
            raise RequestError(message, "structured_outputs")

    @property
    def constraint(self) -> tuple[str, Any]:
        """The name and the value of the one constraint that is given, such as `("regex", "[0-9]+")`."""
        name = self._find_given_constraints()[0]
        return name, getattr(self, name)

    def _find_given_constraints(self) -> list[str]:
        return [name for name in _CONSTRAINT_FIELDS if getattr(self, name) not in (None, False)]


@dataclass(kw_only=True)
class SamplingParams:
    """The parameters that control how the outputs of one prompt are sampled, and when they end.

    Names and defaults are vLLM's. An invalid value raises `RequestError`, which is a `ValueError`.

    Attributes:
        n: The number of outputs for each prompt, up to 16,384.
        temperature: The divisor of the logits, from 0 to 100. A value below 0.00001 selects greedy decoding.
        top_k: Only this many of the likeliest tokens can be sampled. 0 and -1 turn the limit off.
        top_p: Only the likeliest tokens whose probabilities add up to this can be sampled. It is above 0 and at most 1.
        min_p: A token can be sampled only if its probability is at least this fraction of the likeliest token's.
        repetition_penalty: A factor from 0.01 to 100. Above 1, it discourages tokens of the prompt and of the output.
        presence_penalty: A number from -2 to 2 that is subtracted from the logit of every token in the output so far.
        frequency_penalty: A number from -2 to 2 that is subtracted once for each time that a token has been generated.
        logit_bias: A dict from token ids to numbers from -100 to 100, which are added to their logits.
        seed: A 64-bit seed for this request. With None or -1, it derives from the engine's seed and a sequence counter.
        max_tokens: The maximum number of tokens in each output, or None for no limit. A full context also ends it.
        min_tokens: No stop token or stop string ends an output within this many tokens.
        stop: A string, or up to 256 strings of up to 4,096 characters each. The text ends before the first to appear.
        stop_token_ids: Tokens that end an output, in addition to the model's end-of-sequence tokens.
        ignore_eos: Whether to continue after an end-of-sequence token.
        logprobs: The number of likeliest tokens to report at each output position, along with the sampled token. The
            limit is the engine's `max_logprobs`, and -1 means the whole vocabulary. Log-probabilities are the model's
            own, before penalties, logit bias and temperature.
        prompt_logprobs: The number of likeliest tokens to report at each prompt position, as for `logprobs`.
        detokenize: Whether to produce text. With False, outputs have only token ids.
        skip_special_tokens: Whether to leave special tokens out of the text.
        include_stop_str_in_output: Whether the text keeps the stop string or stop token that ended it.
        structured_outputs: A `StructuredOutputsParams`, or a dict of its fields, that constrains the output.
        thinking_token_budget: The maximum number of reasoning tokens, after which `</think>` is forced. None and -1
            set no limit.
    """

    n: Annotated[int, Meta(ge=1, le=16384)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: _CountOrMinusOne = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[_NonNegativeInt, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = 16
    min_tokens: _NonNegativeInt = 0
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=256)] | None = None
    stop_token_ids: list[_NonNegativeInt] | None = None
    ignore_eos: bool = False
    logprobs: _CountOrMinusOne | None = None
    prompt_logprobs: _CountOrMinusOne | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: _CountOrMinusOne | None = None

    def __post_init__(self) -> None:
        self.structured_outputs = _parse_structured_outputs(self.structured_outputs)
        for field in fields(self):
            value = getattr(self, field.name)
            try:
                converted = msgspec.convert(_to_builtin(value), field.type, str_keys=_has_string_keys(value))
            except msgspec.ValidationError as error:
                raise RequestError(f"{field.name}={reprlib.repr(value)} is invalid: {error}", field.name) from None
            setattr(self, field.name, converted)

        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}", "min_tokens")

    @property
    def stop_strings(self) -> list[str]:
        """The value of `stop`, as a list."""
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []


def _parse_structured_outputs(value: Any) -> Any:
    """Converts a dict to a `StructuredOutputsParams`. An existing object is copied, which validates it again."""
    if isinstance(value, StructuredOutputsParams):
        return replace(value)
    if not isinstance(value, dict):
        return value

    keywords = {name: item for name, item in value.items() if item is not None}
    field_names = {field.name for field in fields(StructuredOutputsParams)}
    for name in keywords:
        if name not in field_names:
            raise RequestError(f"structured_outputs has no field {reprlib.repr(name)}", "structured_outputs")
    return StructuredOutputsParams(**keywords)


def _to_builtin(value: Any) -> Any:
    """Converts NumPy's and torch's scalars and arrays to Python's numbers and lists, at any depth."""
    if isinstance(value, dict):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _has_string_keys(value: Any) -> bool:
    """Returns whether `value` is a dict with only string keys, as a `logit_bias` from JSON is."""
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)
