"""The grammars of tool calls: what they allow is parsed into valid calls, and they allow what a model would write."""

import json
import random

import jsonschema_rs
import pytest
from tokenizers import Tokenizer as Backend

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import ToolChoice
from rorqual.text.chat.output_parser import OutputParser
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.grammar import matcher as grammar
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

NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
    "required": ["next"],
    "additionalProperties": False,
}
PROPERTIES = {
    "text": {"type": "string", "description": "any </ text"},
    "short": {"type": "string", "minLength": 1, "maxLength": 3},
    "unit": {"$ref": "#/$defs/unit"},
    "maybe": {"type": ["string", "null"], "enum": ["a", None]},
    "either": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 3, "maximum": 9}]},
    "code": {"type": "string", "pattern": "^[a-c]{2}$"},
    'é "q"': {"type": "array", "items": {"$ref": "#/properties/unit"}, "maxItems": 2},
    "list": {"$ref": "#/$defs/node"},
}
RICH = {"type": "object", "properties": PROPERTIES, "required": ["text", "unit", "list"], "additionalProperties": False}
RICH["$defs"] = {"node": NODE, "unit": {"enum": ["°C", 'in"ch']}}
FUNCTIONS = [
    {"name": "rich", "parameters": RICH, "strict": True},
    {"name": "rich_not", "parameters": {"type": "object", "additionalProperties": {"type": "boolean"}}},
    {"name": "bare"},
]
USUAL = {
    "text": 'a < "b"\n</c>',
    "short": "é",
    "unit": "°C",
    "maybe": "a",
    "either": "x",
    "list": {"next": {"next": None}},
}
SYNTAXES = ["v4", "v4.1", "json", "json with tokens"]


class Model:
    """A tokenizer, with one markup."""

    def __init__(self, folder, name):
        backend = Backend.from_file(str(write_deepseek_tokenizer(folder) / "tokenizer.json"))
        backend.add_tokens(["<tool_call>", "</tool_call>"] if name == "json with tokens" else [])
        backend.save(str(folder / "tokenizer.json"))
        self.name, self.tokenizer = name, Tokenizer(folder)
        self.size = max(self.tokenizer.added_tokens) + 1
        self.syntax = (
            HermesToolFormat(self.tokenizer, True, False)
            if "json" in name
            else DsmlToolFormat(self.tokenizer, name == "v4.1")
        )
        pieces = [self.tokenizer.token_bytes(id) for id in range(self.size)]
        self.vocabulary = grammar.build_llguidance_tokenizer(pieces, self.tokenizer.added_tokens, [EOS])
        self.closers = [
            id for id, piece in enumerate(pieces) if set(piece) & set(b'<>/"}]\n') or id in self.syntax.added_tokens
        ]

    def matcher(self, choice, functions=FUNCTIONS, answer=None):
        matcher = grammar.create_matcher(self.vocabulary, build_tool_grammar(self.syntax, functions, choice, answer))
        grammar.check_matcher(matcher)
        return matcher

    def writes(self, *calls):
        return render_hermes_calls(*calls)[1:] if "json" in self.name else render_dsml_calls(*calls, version=self.name)

    def accepts(self, text, *arguments):
        matcher, tokens = self.matcher(*arguments), self.tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def wander(self, choice, dice):
        """Draws allowed tokens, with a liking for those that end things."""
        matcher, tokens = self.matcher(choice), []
        while not matcher.is_accepting() or dice.random() < 0.5:
            mask = matcher.compute_bitmask()
            liked = [id for id in self.closers if grammar.is_token_allowed(mask, id)] if dice.random() < 0.8 else []
            marked = [id for id in liked if id in self.syntax.added_tokens]
            token = dice.choice(
                marked or liked or [id for id in range(self.size) if grammar.is_token_allowed(mask, id)]
            )
            if token == EOS:
                break
            assert matcher.consume_token(token), matcher.get_error()
            tokens.append(token)
        return tokens


@pytest.fixture(scope="module", params=SYNTAXES)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("tokenizer"), request.param)


def test_whatever_a_required_call_writes_is_valid(model):
    schemas = {it["name"]: it.get("parameters", {"maxProperties": 0}) for it in FUNCTIONS}
    for seed in range(15):
        name = list(schemas)[seed % 3]
        tokens = model.wander(ToolChoice("required", [name]), random.Random(seed))
        parser, text = (
            OutputParser(model.tokenizer, [], model.syntax, ToolChoice(), True),
            Detokenizer(model.tokenizer, [], True),
        )
        _, content, calls = collect_parts(
            [part for token in tokens for part in parser.push(token, text.push(token))] + parser.finish(False)
        )
        assert calls and not content, model.tokenizer.decode(tokens)
        for called, arguments in calls:
            assert called == name
            jsonschema_rs.validate(schemas[name], arguments)


def test_a_required_call_is_written_as_the_model_is_used_to(model):
    required, rich, bare = ToolChoice("required"), ("rich", USUAL), ("bare", {})
    assert model.accepts(model.writes(rich, bare, ("rich_not", {"any": True})), required)
    for wrong in ("rich", USUAL | {"short": "long"}), ("rich", {"text": ""}), ("bare", {"a": 1}), ("other", {}):
        assert not model.accepts(model.writes(wrong), required)
    assert not model.accepts("", required) and not model.accepts("Sure." + model.writes(bare), required)


def test_a_named_tool_is_called_exactly_once(model):
    named, bare = ToolChoice("required", ["bare"], parallel=False), ("bare", {})
    assert [model.accepts(model.writes(*calls), named) for calls in ([bare], [bare, bare], [("rich", USUAL)])] == [
        True,
        False,
        False,
    ]


def test_strict_and_allowed_tools_leave_the_model_free_to_answer(model):
    auto, wrong = ToolChoice(), model.writes(("rich", {"text": 1}))
    for text in (
        "",
        "a < b\n\n<tool",
        "So <." + model.writes(("rich", USUAL)),
        model.writes(("bare", {"not": ["strict"], "a": "b"})),
    ):
        assert model.accepts(text, auto), text
    assert not model.accepts(wrong, auto) and not model.accepts("So" + wrong, auto)
    only = ToolChoice("auto", ["bare"])
    assert model.accepts("text", only) and not model.accepts(model.writes(("rich_not", {})), only)
    assert build_tool_grammar(model.syntax, FUNCTIONS[1:], auto, None) is None


def test_with_a_response_schema_a_reply_is_that_or_calls(model):
    rules = ToolChoice(), FUNCTIONS[1:], {"type": "array", "items": {"type": "integer"}}
    texts = "[1, 2]", model.writes(("bare", {})), "hello", '["a"]'
    assert [model.accepts(text, *rules) for text in texts] == [True, True, False, False]


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(model):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    assert model.accepts(model.writes(("f", {"a": [1]})), ToolChoice("required"), [function])
    with pytest.raises(RequestError, match="uniqueItems"):
        model.matcher(ToolChoice("required"), [function | {"strict": True}])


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
def test_a_broken_schema_is_refused(model, parameters):
    with pytest.raises(RequestError):
        matcher = model.matcher(ToolChoice("required"), [{"name": "f", "parameters": parameters, "strict": True}])
        matcher.consume_tokens(model.tokenizer.encode(model.writes(("f", {}))))
        grammar.check_matcher(matcher)


def test_references_cannot_blow_a_grammar_up(tmp_path):
    large = {"type": "array", "description": "x" * 100_000}
    parameters = {"properties": {str(n): {"$ref": "#/$defs/large"} for n in range(1000)}, "$defs": {"large": large}}
    with pytest.raises(RequestError, match="their grammar has over"):
        Model(tmp_path, "v4").matcher(ToolChoice("required"), [{"name": "f", "parameters": parameters}])
