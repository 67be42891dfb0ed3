"""A tool grammar allows only outputs that parse into valid calls, and allows the calls that a model would write."""

import json
import random

import jsonschema_rs
import pytest
import tokenizers

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import ToolChoice
from rorqual.text.chat.output_parser import OutputParser
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.grammar.matcher import build_llguidance_tokenizer, check_matcher, create_matcher, is_token_allowed
from rorqual.text.grammar.validator import GrammarValidator
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.dsml import DsmlToolFormat
from rorqual.text.tools.hermes import HermesToolFormat
from rorqual.text.tools.tool_grammar import build_tool_grammar
from tests.support.tokenizers import (
    EOS,
    collect_parts,
    render_dsml_calls,
    render_hermes_calls,
    write_deepseek_tokenizer,
)

LINKED_LIST_SCHEMA = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
    "required": ["next"],
    "additionalProperties": False,
}
# This schema has a parameter for each way in which a DSML value can be constrained.
COMPLEX_SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "any </ text"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "unit": {"$ref": "#/$defs/unit"},
        "maybe": {"type": ["string", "null"], "enum": ["a", None]},
        "either": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 3, "maximum": 9}]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        'é "q"': {"type": "array", "items": {"$ref": "#/properties/unit"}, "maxItems": 2},
        "list": {"$ref": "#/$defs/node"},
    },
    "required": ["text", "unit", "list"],
    "additionalProperties": False,
    "$defs": {"node": LINKED_LIST_SCHEMA, "unit": {"enum": ["°C", 'in"ch']}},
}
VALID_ARGUMENTS = {
    "text": 'a < "b"\n</c>',
    "short": "é",
    "unit": "°C",
    "maybe": "a",
    "either": "x",
    "list": {"next": {"next": None}},
}

# The name of the strict function is a prefix of the next one's, which a grammar must keep apart.
NON_STRICT_FUNCTIONS = [
    {"name": "search_flags", "parameters": {"type": "object", "additionalProperties": {"type": "boolean"}}},
    {"name": "ping"},
]
FUNCTIONS = [{"name": "search", "parameters": COMPLEX_SCHEMA, "strict": True}, *NON_STRICT_FUNCTIONS]
SEARCH_CALL = ("search", VALID_ARGUMENTS)
PING_CALL = ("ping", {})

AUTO = ToolChoice("auto")
REQUIRED = ToolChoice("required")


class GrammarHarness:
    """A tokenizer and a tool format, with helpers that run their grammars."""

    def __init__(self, folder, format_name):
        tokenizer_path = str(write_deepseek_tokenizer(folder) / "tokenizer.json")
        if format_name == "hermes with added tokens":
            backend = tokenizers.Tokenizer.from_file(tokenizer_path)
            backend.add_tokens(["<tool_call>", "</tool_call>"])
            backend.save(tokenizer_path)
        self.tokenizer = Tokenizer(folder)

        self._format_name = format_name
        self._is_hermes = format_name.startswith("hermes")
        if self._is_hermes:
            self.tool_format = HermesToolFormat(self.tokenizer, is_trained=True, is_instructed=False)
        else:
            self.tool_format = DsmlToolFormat(self.tokenizer, is_v41=format_name == "v4.1")

        self._token_ids = range(max(self.tokenizer.added_tokens) + 1)
        token_bytes = [self.tokenizer.token_bytes(token_id) for token_id in self._token_ids]
        self._llguidance_tokenizer = build_llguidance_tokenizer(token_bytes, self.tokenizer.added_tokens, [EOS])
        added_tokens = {token_id: token.content for token_id, token in self.tokenizer.added_tokens.items()}
        self.validator = GrammarValidator(len(self._token_ids), added_tokens, [EOS])
        # These tokens can close a string, an object or a tag.
        self._closing_ids = [
            token_id
            for token_id in self._token_ids
            if set(token_bytes[token_id]) & set(b'<>/"}]\n') or token_id in self.tool_format.added_tokens
        ]

    def compile(self, tool_choice, functions=FUNCTIONS, response_schema=None):
        lark = build_tool_grammar(self.tool_format, functions, tool_choice, response_schema, self.validator)
        matcher = create_matcher(self._llguidance_tokenizer, lark)
        check_matcher(matcher)
        return matcher

    def render(self, *calls):
        if self._is_hermes:
            return render_hermes_calls(*calls).removeprefix("\n")
        return render_dsml_calls(*calls, version=self._format_name)

    def accepts(self, text, tool_choice, functions=FUNCTIONS, response_schema=None):
        """Returns whether the grammar allows `text` as a complete output."""
        matcher = self.compile(tool_choice, functions, response_schema)
        token_ids = self.tokenizer.encode(text)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def sample_output(self, tool_choice, rng):
        """Returns the token ids of a random output that the grammar allows."""
        matcher = self.compile(tool_choice)
        token_ids = []
        while not matcher.is_accepting() or rng.random() < 0.5:
            token_id = self._sample_token(matcher.compute_bitmask(), rng)
            if token_id == EOS:
                break
            assert matcher.consume_token(token_id), matcher.get_error()
            token_ids.append(token_id)
        return token_ids

    def parse(self, token_ids):
        parser = OutputParser(self.tokenizer, [], tool_format=self.tool_format, tool_choice=AUTO, has_grammar=True)
        detokenizer = Detokenizer(self.tokenizer, [], skip_special_tokens=True)
        parts = []
        for token_id in token_ids:
            parts += parser.push(token_id, detokenizer.push(token_id))
        return collect_parts(parts + parser.finish(is_truncated=False))

    def _sample_token(self, bitmask, rng):
        """Samples an allowed token. Closing tokens are preferred, so that outputs stay short."""
        if rng.random() < 0.8:
            closing_ids = [token_id for token_id in self._closing_ids if is_token_allowed(bitmask, token_id)]
            added_ids = [token_id for token_id in closing_ids if token_id in self.tool_format.added_tokens]
            if closing_ids:
                return rng.choice(added_ids or closing_ids)
        return rng.choice([token_id for token_id in self._token_ids if is_token_allowed(bitmask, token_id)])


@pytest.fixture(scope="module", params=["v4", "v4.1", "hermes", "hermes with added tokens"])
def harness(request, tmp_path_factory):
    harness = GrammarHarness(tmp_path_factory.mktemp("tokenizer"), request.param)
    yield harness
    harness.validator.close()


# Each seed checks each of the three functions once.
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 5), marks=pytest.mark.slow)], ids=["few", "more"])
def test_every_output_of_a_required_call_satisfies_its_schema(harness, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        for function in FUNCTIONS:
            token_ids = harness.sample_output(ToolChoice("required", names=[function["name"]]), rng)
            parsed = harness.parse(token_ids)

            text = harness.tokenizer.decode(token_ids)
            assert parsed.calls, text
            assert not parsed.content, text
            for name, arguments in parsed.calls:
                assert name == function["name"]
                jsonschema_rs.validate(function.get("parameters", {"maxProperties": 0}), arguments)


def test_required_calls_can_be_written_as_the_model_was_trained_to(harness):
    assert harness.accepts(harness.render(SEARCH_CALL, PING_CALL, ("search_flags", {"any": True})), REQUIRED)


def test_a_required_call_must_satisfy_its_schema(harness):
    invalid_calls = [
        ("search", VALID_ARGUMENTS | {"short": "long"}),
        ("search", {"text": ""}),
        ("ping", {"a": 1}),
        ("unknown", {}),
    ]
    for call in invalid_calls:
        assert not harness.accepts(harness.render(call), REQUIRED), call


def test_a_required_call_can_be_neither_omitted_nor_preceded_by_text(harness):
    assert not harness.accepts("", REQUIRED)
    assert not harness.accepts("Sure." + harness.render(PING_CALL), REQUIRED)


def test_a_named_tool_is_called_exactly_once(harness):
    tool_choice = ToolChoice("required", names=["ping"], parallel=False)
    assert harness.accepts(harness.render(PING_CALL), tool_choice)
    assert not harness.accepts(harness.render(PING_CALL, PING_CALL), tool_choice)
    assert not harness.accepts(harness.render(SEARCH_CALL), tool_choice)


def test_auto_allows_any_text_and_constrains_only_strict_tools(harness):
    assert harness.accepts("", AUTO)
    assert harness.accepts("a < b\n\n<tool", AUTO)
    assert harness.accepts("So <." + harness.render(SEARCH_CALL), AUTO)
    assert harness.accepts(harness.render(("ping", {"not": ["strict"], "a": "b"})), AUTO)

    invalid_call = harness.render(("search", {"text": 1}))
    assert not harness.accepts(invalid_call, AUTO)
    assert not harness.accepts("So" + invalid_call, AUTO)


def test_auto_with_a_list_of_names_allows_text_but_no_other_tool(harness):
    tool_choice = ToolChoice("auto", names=["ping"])
    assert harness.accepts("text", tool_choice)
    assert not harness.accepts(harness.render(("search_flags", {})), tool_choice)


def test_auto_needs_no_grammar_without_strict_tools(harness):
    assert build_tool_grammar(harness.tool_format, NON_STRICT_FUNCTIONS, AUTO, response_schema=None) is None


def test_with_a_response_schema_the_output_is_either_that_json_or_calls(harness):
    def accepts(text):
        response_schema = {"type": "array", "items": {"type": "integer"}}
        return harness.accepts(text, AUTO, NON_STRICT_FUNCTIONS, response_schema)

    assert accepts("[1, 2]")
    assert accepts(harness.render(PING_CALL))
    assert not accepts("hello")
    assert not accepts('["a"]')


def test_an_unenforceable_keyword_is_refused_only_in_a_strict_tool(harness):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    assert harness.accepts(harness.render(("f", {"a": [1]})), REQUIRED, [function])
    with pytest.raises(RequestError, match="uniqueItems"):
        harness.compile(REQUIRED, [function | {"strict": True}])


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#"},
        {"properties": {"a": {"$ref": "#/nowhere"}}},
        {"properties": {"a": {"$ref": "https://example.invalid/schema"}}},
        {"properties": {"a": {"type": "string", "minLength": 3, "maxLength": 2}}, "required": ["a"]},
        {"properties": []},
        {"required": [{}]},
    ],
    ids=json.dumps,
)
def test_an_invalid_schema_is_refused(harness, parameters):
    # llguidance finds some faults when it compiles the grammar, and others only when it reads tokens.
    with pytest.raises(RequestError):
        matcher = harness.compile(REQUIRED, [{"name": "f", "parameters": parameters, "strict": True}])
        matcher.consume_tokens(harness.tokenizer.encode(harness.render(("f", {}))))
        check_matcher(matcher)


def test_references_cannot_expand_a_grammar_beyond_its_size_limit(tmp_path):
    parameters = {
        "properties": {str(i): {"$ref": "#/$defs/large"} for i in range(1000)},
        "$defs": {"large": {"type": "array", "description": "x" * 100_000}},
    }
    with pytest.raises(RequestError, match="their grammar has over"):
        GrammarHarness(tmp_path, "v4").compile(REQUIRED, [{"name": "f", "parameters": parameters, "strict": True}])


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
# Each case is a schema with a keyword that cannot be enforced, a value that it must allow, and one that it must not.
LOOSE_SCHEMAS = {
    "look-ahead": (STRING | {"pattern": "^(?!-)[a-z-]+$", "maxLength": 3}, "a-b", "long"),
    "back-reference": (STRING | {"pattern": r"(a)\1"}, "aa", 1),
    "word boundary": (STRING | {"pattern": r"\bword\b", "minLength": 2}, "word", "w"),
    "broken pattern": (STRING | {"pattern": "["}, "[", 1),
    "odd format": (STRING | {"format": 1}, "a", 1),
    "null keywords": (STRING | dict.fromkeys(["enum", "const", "pattern", "maxLength", "anyOf", "$ref"]), "a", 1),
    "empty enum": (STRING | {"enum": []}, "a", 1),
    "enum of another type": (INTEGER | {"enum": ["1", "2"]}, 1, 1.5),
    "unknown type": ({"type": "int", "enum": [1, 2]}, 1, 3),
    "missing $ref": (INTEGER | {"$ref": "#/$defs/missing"}, 1, 1.5),
    "remote $ref": (INTEGER | {"$ref": "https://example.invalid/schema"}, 1, 1.5),
    "unknown dialect": (INTEGER | {"$schema": "mine", "$id": "a b::"}, 1, 1.5),
    "crossed bounds": (INTEGER | {"minimum": 5, "maximum": 1}, 3, 1.5),
    "bound as text": (INTEGER | {"minimum": "1", "maximum": 9}, 1, 10),
    "bound of a double": ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 1.5, -1),
    "bound of an int64": (INTEGER | {"minimum": -(2**63), "maximum": 9}, -1, 10),
    "huge length": (STRING | {"minLength": 1, "maxLength": 2**53 - 1}, "a", ""),
    "length as a float": (STRING | {"maxLength": 2.0}, "ab", "abc"),
    "multiple of zero": (INTEGER | {"multipleOf": 0}, 1, 1.5),
    "overlapping oneOf": ({"oneOf": [STRING, STRING | {"maxLength": 1}]}, "ab", 1),
    "contradictory allOf": (STRING | {"allOf": [STRING, INTEGER]}, "a", 1),
    "type that allOf rules out": ({"type": ["string", "null"], "allOf": [{"type": "null"}]}, None, 1),
    "conditions": (STRING | {"not": {"const": "b"}, "if": STRING, "then": STRING}, "a", 1),
    "type as items": ({"type": "array", "items": "string", "maxItems": 1}, ["a"], ["a", "b"]),
    "tuple": ({"type": "array", "items": [STRING | {"pattern": "(?=a)"}, INTEGER]}, ["a", 1], [1, 1]),
    "required of draft 3": ({"type": "object", "properties": {"a": INTEGER}, "required": True}, {}, {"a": "b"}),
    "null property": ({"type": "object", "properties": {"a": None}, "required": ["a", None]}, {"a": 1}, {}),
    "size of an open object": (
        {"type": "object", "properties": {"a": INTEGER}, "minProperties": 1},
        {"a": 1},
        {"a": "b"},
    ),
    "properties as a list": ({"type": "object", "properties": [STRING]}, {"a": 1}, 1),
    "names by look-ahead": (
        {"type": "object", "patternProperties": {"^(?!_)": STRING}, "additionalProperties": False},
        {"a": "b"},
        1,
    ),
    "properties named like keywords": (
        {"type": "object", "properties": {"pattern": STRING | {"pattern": "(?=a)"}, "$ref": INTEGER}},
        {"pattern": "(", "$ref": 1},
        {"$ref": "a"},
    ),
}


def define_f(parameters, strict=False):
    return [{"name": "f", "parameters": parameters, "strict": strict}]


@pytest.mark.parametrize(("schema", "valid", "invalid"), LOOSE_SCHEMAS.values(), ids=LOOSE_SCHEMAS)
def test_the_rest_of_a_loose_schema_holds_at_any_depth(harness, schema, valid, invalid):
    nested = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/loose"}, {"type": "null"}]}}
    functions = define_f({"properties": {"top": schema, "nested": nested}, "$defs": {"loose": schema}})

    assert harness.accepts(harness.render(("f", {"top": valid, "nested": [valid]})), REQUIRED, functions)
    assert not harness.accepts(harness.render(("f", {"top": invalid})), REQUIRED, functions)
    assert not harness.accepts(harness.render(("f", {"nested": [invalid]})), REQUIRED, functions)


ONE_INTEGER = {"type": "object", "properties": {"n": INTEGER}}
TREE = {"type": "object", "properties": {"n": INTEGER, "child": {"$ref": "#/$defs/tree", "type": "object"}}}


@pytest.mark.parametrize(
    "parameters",
    [
        ONE_INTEGER | {"required": None},
        ONE_INTEGER | {"required": "n", "additionalProperties": None, "$defs": None},
        ONE_INTEGER | {"type": "dict", "$schema": "mine", "enum": []},
        ONE_INTEGER | {"$ref": "#"},
        ONE_INTEGER | {"additionalProperties": True},
        ONE_INTEGER | {"additionalProperties": "no"},
        ONE_INTEGER | {"minProperties": 1},
        {"allOf": [ONE_INTEGER, {"properties": {"a": STRING | {"pattern": "(?=a)"}}}]},
        {"anyOf": [ONE_INTEGER, {"type": "null"}]},
        ONE_INTEGER | {"allOf": [{"anyOf": [{}, {}]}] * 10},
        {"allOf": [{"$ref": "#/$defs/tree"}], "$defs": {"tree": TREE}},
        {"properties": {"a": STRING}, "$ref": "#/$defs/one", "$defs": {"one": ONE_INTEGER}},
        {"properties": {"a": STRING}, "allOf": [ONE_INTEGER | {"required": ["n"]}]},
        {"type": "object", "$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
        {"properties": {"n": INTEGER, "a": {"$ref": "#/properties/b"}, "b": {"$ref": "#/properties/a"}}},
        {"properties": {"n": INTEGER, "a": {"allOf": [{"$ref": "#/properties/a"}, STRING]}}},
    ],
    ids=json.dumps,
)
def test_the_parameters_hold_if_the_top_of_their_schema_is_loose(harness, parameters):
    assert harness.accepts(harness.render(("f", {"n": 1})), REQUIRED, define_f(parameters))
    assert not harness.accepts(harness.render(("f", {"n": 1.5})), REQUIRED, define_f(parameters))


def test_the_parameters_follow_one_case_of_a_union_at_the_top(harness):
    cases = [
        {"properties": {"kind": {"const": "line"}, "n": INTEGER}, "required": ["kind", "n"]},
        {"properties": {"kind": {"const": "word"}, "word": STRING}, "required": ["kind", "word"]},
    ]
    functions = define_f({"type": "object", "oneOf": cases})

    def accepts(**arguments):
        return harness.accepts(harness.render(("f", arguments)), REQUIRED, functions)

    assert accepts(kind="line", n=1)
    assert accepts(kind="word", word="a")
    assert not accepts(kind="line", word="a")
    assert not accepts(kind="line", n="a")
    assert not accepts()


def test_additional_parameters_may_resemble_listed_ones(harness):
    functions = define_f(ONE_INTEGER | {"additionalProperties": STRING})
    assert harness.accepts(harness.render(("f", {"n": 1, "nn": "a", "m": "b"})), REQUIRED, functions)
    assert not harness.accepts(harness.render(("f", {"n": "a"})), REQUIRED, functions)


def test_names_that_only_a_pattern_allows_stay_possible(harness):
    parameters = {"patternProperties": {"^x-": STRING}, "additionalProperties": False}
    assert harness.accepts(harness.render(("f", {"x-a": "b"})), REQUIRED, define_f(parameters))


def test_a_schema_as_zod_writes_it_for_an_mcp_server_is_enforced_where_it_can_be(harness):
    email_pattern = r"^(?!\.)(?!.*\.\.)[\w.+-]+@[\w.-]+$"
    assignee = {"type": "object", "properties": {"email": STRING | {"format": "email", "pattern": email_pattern}}}
    parameters = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "state": STRING | {"enum": ["open", "closed"], "default": "open"},
            "page": INTEGER | {"exclusiveMinimum": 0, "maximum": 2**53 - 1},
            "assignees": {"type": "array", "items": assignee, "uniqueItems": True},
            "reviewer": {"anyOf": [{"not": {}}, {"$ref": "#/properties/assignees/items"}]},
            "labels": {"type": "object", "propertyNames": STRING, "additionalProperties": STRING},
        },
        "required": ["state"],
        "additionalProperties": False,
    }
    person = {"email": "a@example.invalid"}
    arguments = {"state": "open", "page": 1, "assignees": [person], "reviewer": person, "labels": {"a": "b"}}

    def accepts(arguments):
        return harness.accepts(harness.render(("f", arguments)), REQUIRED, define_f(parameters))

    assert accepts(arguments)
    assert not accepts({"page": 1})
    for change in [{"state": "merged"}, {"page": 0}, {"assignees": [{"email": "a"}]}, {"labels": {"a": 1}}, {"x": 1}]:
        assert not accepts(arguments | change), change


def test_a_loose_tool_does_not_excuse_a_strict_one(harness):
    parameters = {"properties": {"a": STRING | {"pattern": "(?!-)"}}}
    functions = [{"name": "loose", "parameters": parameters}, *define_f(parameters, strict=True)]
    with pytest.raises(RequestError, match="look-around"):
        harness.compile(REQUIRED, functions)


def test_schemas_beyond_the_limits_allow_any_arguments_with_a_warning(tmp_path, caplog):
    harness = GrammarHarness(tmp_path, "v4")
    functions = define_f({"properties": {"a": {"enum": ["x" * 2**20]}}})
    assert harness.accepts(harness.render(("f", {"b": 1})), REQUIRED, functions)
    assert "may have any arguments" in caplog.text
    harness.validator.close()
