"""Turns a request's structured output and thinking budget into the `OutputConstraints` that the engine enforces."""

import json
from collections.abc import Collection
from typing import Any

from rorqual.errors import RequestError
from rorqual.frontend.sampling_params import SamplingParams, StructuredOutputsParams
from rorqual.scheduler.messages import OutputConstraints
from rorqual.text.grammar.validator import MAX_NESTING, GrammarValidator, check_nesting
from rorqual.text.tokenizer import Tokenizer

_BYTE_ORDER_MARK = "\ufeff"
# The whitespace between JSON tokens is bounded, or a model could fill its whole output with it.
_WHITESPACE_PATTERN = r"[ \t\r\n]{1,64}"

# Keywords of JSON Schema whose value is a schema or a list of schemas.
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# Keywords whose value maps names to schemas.
_PROPERTY_KEYWORDS = ("properties", "patternProperties")
_SCHEMA_MAP_KEYWORDS = (*_PROPERTY_KEYWORDS, "$defs", "definitions")


class ConstraintsBuilder:
    """Builds the `OutputConstraints` of requests, and validates their grammars. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens if tokenizer else {}
        added_token_texts = {token_id: token.content for token_id, token in added_tokens.items()}
        self.validator: GrammarValidator | None = None
        if eos_token_ids:
            self.validator = GrammarValidator(vocab_size, added_token_texts, sorted(eos_token_ids))

    def close(self) -> None:
        """Ends the processes that validate grammars."""
        if self.validator is not None:
            self.validator.close()

    def build_grammar(self, params: SamplingParams) -> str | None:
        """Returns the Lark grammar for `params.structured_outputs`, or None if that is not set.

        This blocks while a new grammar is validated, so prompts with the same parameters should share the result.
        """
        structured_outputs = params.structured_outputs
        if structured_outputs is None:
            return None
        if self._tokenizer is None:
            raise RequestError("structured_outputs needs a tokenizer, and none is loaded", "structured_outputs")
        for field in ("ignore_eos", "min_tokens"):
            if getattr(params, field):
                raise RequestError(f"{field} cannot be used with structured output, which decides the end", field)

        # The messages raised in this block have no subject, and the handler puts the field's name before them.
        kind, value = structured_outputs.constraint
        try:
            if self.validator is None:
                raise RequestError("needs an end-of-sequence token, and this model names none")
            if kind in ("json", "json_object"):
                return self.validator.validate("json", _build_schema(structured_outputs))
            if kind == "grammar":
                value = value.removeprefix(_BYTE_ORDER_MARK)
            return self.validator.validate(kind, value)
        except RequestError as error:
            raise RequestError(f"structured_outputs.{kind} {error}", "structured_outputs") from None

    def build_for_prompt(
        self, prompt_token_ids: list[int], params: SamplingParams, grammar: str | None
    ) -> OutputConstraints | None:
        """Returns one prompt's constraints, or None if it has none. `grammar` is the result of `build_grammar`."""
        budget = None if params.thinking_token_budget == -1 else params.thinking_token_budget
        if grammar is None and budget is None:
            return None
        if self._tokenizer is None:
            raise RequestError("thinking_token_budget needs a tokenizer, and none is loaded", "thinking_token_budget")

        starts_in_reasoning = self._tokenizer.ends_in_reasoning(prompt_token_ids)
        if grammar is not None and not starts_in_reasoning:
            # The grammar applies from the first token, so the output cannot have any reasoning.
            return OutputConstraints(grammar=grammar)
        if self._tokenizer.think_token_ids is None:
            return None

        think_start_id, think_end_id = self._tokenizer.think_token_ids
        if budget is not None and params.min_tokens > budget and think_end_id in (params.stop_token_ids or ()):
            raise RequestError("min_tokens forbids the stop token that thinking_token_budget forces", "min_tokens")
        if starts_in_reasoning or budget is None:
            return OutputConstraints(grammar=grammar, think_end_id=think_end_id, thinking_token_budget=budget)
        # The model may start reasoning by itself. Its `<think>` token must not count against the budget.
        return OutputConstraints(
            think_start_id=think_start_id, think_end_id=think_end_id, thinking_token_budget=budget + 1
        )


def _build_schema(structured_outputs: StructuredOutputsParams) -> dict[str, Any]:
    """Returns the JSON schema to enforce, with llguidance's options under its key `x-guidance`."""
    schema: Any = {"type": "object"} if structured_outputs.json is None else structured_outputs.json
    if isinstance(schema, str):
        try:
            schema = json.loads(schema.removeprefix(_BYTE_ORDER_MARK))
        except RecursionError:
            raise RequestError(f"is nested more than {MAX_NESTING} levels deep") from None
        except ValueError as error:
            raise RequestError(f"is not valid JSON: {error}") from None
    if not isinstance(schema, dict) or not isinstance(schema.get("x-guidance", {}), dict):
        raise RequestError("must be a JSON object, as must its x-guidance")
    check_nesting(schema)

    options = schema.get("x-guidance", {})
    if structured_outputs.disable_any_whitespace or structured_outputs.whitespace_pattern is not None:
        options = options | {"whitespace_flexible": False, "whitespace_pattern": structured_outputs.whitespace_pattern}
    if "whitespace_flexible" not in options:
        options = {"whitespace_pattern": _WHITESPACE_PATTERN} | options

    if structured_outputs.disable_additional_properties:
        schema = _forbid_additional_properties(schema)
    return {**schema, "x-guidance": options}


def _forbid_additional_properties(schema: Any) -> Any:
    """Returns a copy in which `additionalProperties` defaults to false for every object that lists its properties."""
    if isinstance(schema, list):
        return [_forbid_additional_properties(item) for item in schema]
    if not isinstance(schema, dict):
        return schema

    result = dict(schema)
    for keyword in _SUBSCHEMA_KEYWORDS:
        if keyword in schema:
            result[keyword] = _forbid_additional_properties(schema[keyword])
    for keyword in _SCHEMA_MAP_KEYWORDS:
        if isinstance(schema.get(keyword), dict):
            result[keyword] = {name: _forbid_additional_properties(item) for name, item in schema[keyword].items()}

    if schema.keys() & _PROPERTY_KEYWORDS:
        return {"additionalProperties": False} | result
    return result
