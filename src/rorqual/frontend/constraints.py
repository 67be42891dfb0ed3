"""Turns a request's structured output and thinking budget into what the engine enforces."""

import json
from collections.abc import Collection
from typing import Any

from rorqual.errors import RequestError
from rorqual.frontend.sampling_params import SamplingParams, StructuredOutputsParams
from rorqual.scheduler.messages import OutputConstraints
from rorqual.text.grammar.validator import MAX_NESTING, GrammarValidator, check_nesting
from rorqual.text.tokenizer import Tokenizer

_WHITESPACE_PATTERN = r"[ \t\r\n]{1,64}"  # bounded, or a model could fill its whole reply with it
_MAPS_OF_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_SCHEMAS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"


class ConstraintsBuilder:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos: Collection[int]) -> None:
        self._tokenizer = tokenizer
        added = {id: token.content for id, token in tokenizer.added_tokens.items()} if tokenizer else {}
        self._validator = GrammarValidator(vocab_size, added, sorted(eos)) if eos else None

    def build(self, prompt: list[int], params: SamplingParams) -> OutputConstraints | None:
        """It blocks while a new grammar is tried."""
        return self.build_for_prompt(prompt, params, self.build_grammar(params))

    def close(self) -> None:
        """Ends the processes that try grammars."""
        if self._validator is not None:
            self._validator.close()

    def build_grammar(self, params: SamplingParams) -> str | None:
        """The costly half of `create`, which prompts with the same parameters can share."""
        if params.structured_outputs is None:
            return None
        if self._tokenizer is None:
            raise RequestError("structured_outputs needs a tokenizer, and none is loaded", "structured_outputs")
        return self._grammar(params.structured_outputs, params)

    def build_for_prompt(
        self, prompt: list[int], params: SamplingParams, grammar: str | None
    ) -> OutputConstraints | None:
        """The cheap half of `create`. `grammar` must be the result of `self.grammar(params)`."""
        budget = None if params.thinking_token_budget == -1 else params.thinking_token_budget
        if grammar is None and budget is None:
            return None
        if self._tokenizer is None:
            raise RequestError("thinking_token_budget needs a tokenizer, and none is loaded", "thinking_token_budget")
        markers, reasons = self._tokenizer.think_token_ids, self._tokenizer.ends_in_reasoning(prompt)
        if markers is None or (grammar is not None and not reasons):
            return None if grammar is None else OutputConstraints(grammar)
        opener, closer = markers
        if budget is not None and params.min_tokens > budget and closer in (params.stop_token_ids or ()):
            raise RequestError("min_tokens forbids the stop token that thinking_token_budget forces", "min_tokens")
        if reasons or budget is None:
            return OutputConstraints(grammar, closer, budget)
        return OutputConstraints(None, closer, budget + 1, opener)

    def _grammar(self, form: StructuredOutputsParams, params: SamplingParams) -> str:
        for field in ("ignore_eos", "min_tokens"):
            if getattr(params, field):
                raise RequestError(f"{field} cannot be used with structured output, which decides the end", field)
        name, value = form.constraint
        try:
            if self._validator is None:
                raise RequestError("needs an end-of-sequence token, and this model names none")
            if name in ("json", "json_object"):
                return self._validator.validate("json", _build_schema(form))
            return self._validator.validate(name, value.removeprefix("\ufeff") if name == "grammar" else value)
        except RequestError as error:
            raise RequestError(f"structured_outputs.{name} {error}", "structured_outputs") from None


def _build_schema(form: StructuredOutputsParams) -> dict[str, Any]:
    schema: Any = {"type": "object"} if form.json is None else form.json
    try:
        schema = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
    except RecursionError:
        raise RequestError(f"is nested more than {MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise RequestError(f"is not valid JSON: {error}") from None
    if not isinstance(schema, dict) or not isinstance(schema.get("x-guidance", {}), dict):
        raise RequestError("must be a JSON object, as must its x-guidance")
    check_nesting(schema)
    own = schema.get("x-guidance", {})
    if form.disable_additional_properties:
        schema = _forbid_additional_properties(schema)
    if form.disable_any_whitespace or form.whitespace_pattern is not None:
        own = own | {"whitespace_flexible": False, "whitespace_pattern": form.whitespace_pattern}
    return {
        **schema,
        "x-guidance": own if "whitespace_flexible" in own else {"whitespace_pattern": _WHITESPACE_PATTERN} | own,
    }


def _forbid_additional_properties(schema: Any) -> Any:
    """A copy in which an object that lists its properties has no others, unless it says so."""
    if not isinstance(schema, dict):
        return [*map(_forbid_additional_properties, schema)] if isinstance(schema, list) else schema
    closed = schema | {key: _forbid_additional_properties(schema[key]) for key in _SCHEMAS if key in schema}
    for key in _MAPS_OF_SCHEMAS:
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _forbid_additional_properties(member) for name, member in schema[key].items()}
    return {"additionalProperties": False} | closed if schema.keys() & _MAPS_OF_SCHEMAS[:2] else closed
