"""Tests structured output through the public API. A JSON Schema validator or a regex checks each answer."""

import gc
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema_rs
import psutil
import pytest

from rorqual import LLM, SamplingParams, StructuredOutputsParams
from rorqual.errors import RequestError
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineLimits
from rorqual.text.grammar import validator
from rorqual.text.tokenizer import Tokenizer
from tests.support.checkpoints import speculative_options, write_llama
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_deepseek_tokenizer, write_tokenizer

THINK_END = 314
THINKING_PROMPT = "<｜User｜>Hi<｜Assistant｜><think>"
SMALL_ENGINE = {"kv_cache_memory_bytes": "32M", "max_model_len": 512, "max_num_seqs": 8}

PET_SCHEMA = {"type": "object", "properties": {"kind": {"enum": ["cat", "鯨 <think>", None]}}, "required": ["kind"]}
PERSON_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 12},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": PET_SCHEMA | {"additionalProperties": False}},
}
# This is the same schema as a Windows editor would save it, with a byte order mark and CRLF line ends.
PERSON_SCHEMA_FILE_TEXT = "\ufeff" + json.dumps(PERSON_SCHEMA, indent=2).replace("\n", "\r\n")
CHOICES = ["yes", "yes, but", 'n"o\\', "é🐋\n", "</think>", ""]


def matches_schema(schema):
    return lambda text: jsonschema_rs.is_valid(schema, json.loads(text))


def matches_regex(pattern):
    return re.compile(pattern).fullmatch


# Each case is a value of `structured_outputs`, and a function that says whether an answer is valid.
VALID_CASES = {
    "schema": ({"json": PERSON_SCHEMA}, matches_schema(PERSON_SCHEMA)),
    "schema from a file": ({"json": PERSON_SCHEMA_FILE_TEXT}, matches_schema(PERSON_SCHEMA)),
    "object": ({"json_object": True}, matches_schema({"type": "object"})),
    "compact": (
        {"json": PET_SCHEMA, "disable_any_whitespace": True, "disable_additional_properties": True},
        matches_regex(r'\{"kind":("cat"|"鯨 <think>"|null)\}'),
    ),
    "whitespace pattern": ({"json": {"const": [1]}, "whitespace_pattern": "\t"}, matches_regex(r"\[\t?1\t?\]")),
    "regex": ({"regex": r"^\d{2,3}/[β-ω]+\.(com|org)$"}, matches_regex(r"[0-9]{2,3}/[β-ω]+\.(com|org)")),
    "choice": ({"choice": CHOICES}, lambda text: text in CHOICES),
    "many choices": ({"choice": [f"n{number}" for number in range(3000)]}, matches_regex(r"n[12]?\d{1,3}")),
    "lark": (
        {"grammar": '\ufeffstart: "<" <[315]> N "> " %json {"const": 7}\r\nN: /[a-c]{3}/\r\n'},
        matches_regex("<｜DSML｜[a-c]{3}> 7"),
    ),
    "gbnf": ({"grammar": 'root ::= "a" digit digit?\r\ndigit ::= [0-9]\r\n'}, matches_regex("a[0-9][0-9]?")),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_tokenizer(write_llama(tmp_path_factory.mktemp("llama"), vocab_size=VOCAB_SIZE + 14))


@pytest.fixture(scope="module")
def llm(folder):
    drafter_options = speculative_options("ngram", 3, prompt_lookup_min=1)
    with LLM(folder, async_scheduling=True, **SMALL_ENGINE, **drafter_options) as llm:
        yield llm


def encode(llm, text):
    """Returns the text's token ids, without special tokens around them."""
    return llm.get_tokenizer().encode(text, False)


def make_params(llm, structured_outputs, **overrides):
    """Returns sampling parameters with a bias toward closing characters, without which a random model rarely ends."""
    logit_bias = {encode(llm, character)[0]: 5.0 for character in '"}].'}
    defaults = {"structured_outputs": structured_outputs, "max_tokens": 300, "seed": 1, "logit_bias": logit_bias}
    return SamplingParams(**defaults | overrides)


@pytest.mark.parametrize("case", VALID_CASES)
def test_the_answer_is_valid_with_and_without_reasoning(llm, case):
    structured_outputs, is_valid = VALID_CASES[case]
    params = make_params(llm, structured_outputs, n=2, thinking_token_budget=5)
    direct, reasoned = llm.generate(["Hi", THINKING_PROMPT], params, use_tqdm=False)
    assert [completion.token_ids.index(THINK_END) for completion in reasoned.outputs] == [5, 5]

    answers = [completion.text for completion in direct.outputs]
    answers += [completion.text.split("</think>", 1)[1] for completion in reasoned.outputs]
    for answer in answers:
        assert is_valid(answer)
    assert {completion.finish_reason for completion in direct.outputs + reasoned.outputs} == {"stop"}


def test_a_regex_works_with_a_byte_fallback_tokenizer(tmp_path):
    folder = write_tokenizer(write_llama(tmp_path, vocab_size=VOCAB_SIZE), "metaspace")
    regex = "hello (w|中文){3}<think>"
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex=regex), n=4, max_tokens=50)
    with LLM(folder, **SMALL_ENGINE) as llm:
        [output] = llm.generate("hello", params, use_tqdm=False)
    for completion in output.outputs:
        assert re.fullmatch(regex, completion.text)


def test_the_grammar_overrides_a_logit_bias_but_limits_and_stops_cut_it_short(llm):
    def generate_text_and_reason(**overrides):
        [output] = llm.generate("Hi", make_params(llm, {"regex": "[xy]{3}z"}, **overrides), use_tqdm=False)
        [completion] = output.outputs
        return completion.text, completion.finish_reason

    x, y, z = encode(llm, "xyz")
    assert generate_text_and_reason(logit_bias={EOS: 100, x: -100, y: 50, z: -100}) == ("yyyz", "stop")
    assert generate_text_and_reason(logit_bias={x: 100}, max_tokens=2) == ("xx", "length")
    assert generate_text_and_reason(logit_bias={x: 100}, stop_token_ids=[z]) == ("xxx", "stop")
    assert generate_text_and_reason(logit_bias={x: 100}, stop="z") == ("xxx", "stop")


def test_only_a_reply_without_a_grammar_can_end_inside_its_reasoning(llm):
    [x] = encode(llm, "x")
    params = [
        make_params(llm, {"regex": "x"}, logit_bias={EOS: 100, THINK_END: 50}),
        make_params(llm, {"regex": "x"}, logit_bias={EOS: 100, x: 50}, thinking_token_budget=3),
        SamplingParams(logit_bias={EOS: 100}, thinking_token_budget=3),
    ]
    with_grammar, with_grammar_and_budget, with_budget = llm.generate([THINKING_PROMPT] * 3, params, use_tqdm=False)
    assert with_grammar.outputs[0].token_ids == [THINK_END, x, EOS]
    assert with_grammar_and_budget.outputs[0].token_ids == [x, x, x, THINK_END, x, EOS]
    assert with_budget.outputs[0].token_ids == [EOS]


def build_reference_chain(length):
    """Returns a schema in which `length` definitions each refer to the next."""
    definitions = {f"a{index}": {"$ref": f"#/$defs/a{index + 1}"} for index in range(length)}
    definitions[f"a{length}"] = {"type": "null"}
    return {"$defs": definitions, "$ref": "#/$defs/a0"}


def build_nested_schema(num_levels):
    schema = {"type": "null"}
    for _ in range(num_levels - 1):
        schema = {"type": "array", "items": schema}
    return schema


# Each case is a value of `structured_outputs`, and a pattern that its error message must contain.
INVALID_CASES = [
    ({}, "exactly one"),
    ({"regex": "a", "json_object": True}, "exactly one"),
    ({"structural_tag": "{}"}, "no field 'structural_tag'"),
    ({"choice": []}, "choice"),
    ({"choice": [1]}, "choice"),
    ({"json": "{"}, "json is not valid JSON"),
    ({"json": "[]"}, "must be a JSON object"),
    ({"json": {"maximum": float("nan")}}, "not valid JSON"),
    ({"json": {"enum": {1, 2}}}, "not valid JSON"),
    ({"json": {"type": "wat"}}, "Invalid type: wat$"),
    ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
    ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
    ({"json": {"$ref": "#"}}, "no token can come next"),
    ({"json": build_nested_schema(65)}, "more than 64 levels"),
    ({"json": build_nested_schema(3000)}, "more than 64 levels"),
    ({"json": "[" * 100_000}, "more than 64 levels"),
    ({"json": {"description": "x" * 2**20}}, "the limit is 1048576"),
    ({"json": build_reference_chain(5000)}, "lead too deep"),  # This schema crashes llguidance.
    ({"regex": "(a"}, "regex cannot be enforced: unclosed group$"),
    ({"regex": "(?=a)a"}, "look-around"),
    ({"regex": "a\\"}, "lone backslash"),
    ({"regex": "\ud800"}, "Unicode"),
    ({"grammar": 'start: "a" missing'}, 'unknown name: "missing"'),
    ({"grammar": "start: <[9999]>"}, "9999"),
    ({"grammar": 'start: a "b"\na[max_tokens=3]: /a*/'}, "max_tokens"),
    ({"grammar": "root ::= missing"}, "missing"),
]


@pytest.mark.parametrize(
    ("structured_outputs", "pattern"), INVALID_CASES, ids=[pattern for _, pattern in INVALID_CASES]
)
def test_an_invalid_constraint_is_refused_in_one_line_that_names_the_field(llm, structured_outputs, pattern):
    with pytest.raises(RequestError, match=pattern) as caught:
        llm.generate("Hi", SamplingParams(structured_outputs=structured_outputs))
    message = str(caught.value)
    assert caught.value.field == "structured_outputs"
    assert "structured_outputs" in message
    assert "\n" not in message
    assert len(message) < 500


def test_the_deepest_schema_within_the_limit_is_served(llm):
    schema = build_nested_schema(64)
    [output] = llm.generate("Hi", make_params(llm, {"json": schema}), use_tqdm=False)
    assert jsonschema_rs.is_valid(schema, json.loads(output.outputs[0].text))


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 1}, "min_tokens"),
        ({"thinking_token_budget": 2, "min_tokens": 3, "stop_token_ids": [THINK_END]}, "min_tokens"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ],
)
def test_options_that_conflict_with_a_constraint_are_refused(llm, options, field):
    with pytest.raises(RequestError, match=field) as caught:
        llm.generate(THINKING_PROMPT, SamplingParams(**options))
    assert caught.value.field == field


@pytest.mark.parametrize(("field", "value"), [("structured_outputs", {"regex": "a"}), ("thinking_token_budget", 1)])
def test_a_grammar_or_a_thinking_budget_needs_a_tokenizer(field, value):
    limits = EngineLimits(vocab_size=100, max_model_len=10, max_logprobs=5, eos_token_ids=(1,))
    processor = InputProcessor(limits, tokenizer=None, seed=0)
    with pytest.raises(RequestError, match=f"{field} needs a tokenizer"):
        processor.create_request(Prompt([1]), SamplingParams(**{field: value}))


def test_a_grammar_that_compiles_for_too_long_delays_no_other_and_leaves_no_process(monkeypatch, folder):
    monkeypatch.setattr(validator, "MAX_CPU_S", 0.5)
    limits = EngineLimits(vocab_size=VOCAB_SIZE, max_model_len=10, max_logprobs=5, eos_token_ids=())
    processor = InputProcessor(limits, Tokenizer(folder), seed=0)
    earlier_children = set(psutil.Process().children())
    costly_params = SamplingParams(structured_outputs={"regex": "a?" * 30_000})
    cheap_params = SamplingParams(structured_outputs={"regex": "a"})

    with ThreadPoolExecutor(1) as thread:
        costly_future = thread.submit(processor.create_request, Prompt([5]), costly_params)
        cheap_request = processor.create_request(Prompt([5]), cheap_params)
        assert cheap_request.choices[0].sequence.constraints.grammar == "start: /a/"
        assert "over 0.5 s to compile" in str(costly_future.exception())

    # One idle validation process remains, and it ends with the input processor.
    [child] = set(psutil.Process().children()) - earlier_children
    del processor, costly_future, cheap_request
    gc.collect()
    assert not child.is_running()


@pytest.mark.slow
@pytest.mark.usefixtures("smollm2")
def test_a_trained_model_fills_in_a_schema_and_makes_a_choice():
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
        "additionalProperties": False,
    }
    conversations = [
        [{"role": "user", "content": "Anna is 31 years old. Give her name and age as JSON."}],
        [{"role": "user", "content": "Name the capital of France in one word."}],
    ]
    params = [
        SamplingParams(structured_outputs={"json": schema}, temperature=0, max_tokens=40),
        SamplingParams(structured_outputs={"choice": ["Rome", "Paris", "Oslo"]}, temperature=0, max_tokens=40),
    ]
    with LLM(**SMALL_ENGINE | {"kv_cache_memory_bytes": "128M", "enforce_eager": True}) as llm:
        person, city = llm.chat(conversations, params)
    assert json.loads(person.outputs[0].text) == {"name": "Anna", "age": 31}
    assert city.outputs[0].text == "Paris"
