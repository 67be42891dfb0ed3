"""Structured output as a caller meets it. Another library judges each answer."""

import gc
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import jsonschema_rs
import psutil
import pytest

from rorqual import LLM, SamplingParams, StructuredOutputsParams
from rorqual.errors import RequestError
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineLimits
from rorqual.text.grammar import validator as grammar_trials
from rorqual.text.tokenizer import Tokenizer
from tests.support.checkpoints import speculative_options, write_llama
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_deepseek_tokenizer, write_tokenizer

THINKING = "<｜User｜>Hi<｜Assistant｜><think>"
SMALL = {"kv_cache_memory_bytes": "32M", "max_model_len": 512, "max_num_seqs": 8}
PET = {"type": "object", "properties": {"kind": {"enum": ["cat", "鯨 <think>", None]}}, "required": ["kind"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 12},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": PET | {"additionalProperties": False}},
}
CHOICES = ["yes", "yes, but", 'n"o\\', "é🐋\n", "</think>", ""]


def fits(schema):
    return lambda text: jsonschema_rs.is_valid(schema, json.loads(text))


def matches(pattern):
    return re.compile(pattern).fullmatch


FORMS = {
    "schema": ({"json": SCHEMA}, fits(SCHEMA)),
    "schema as saved": ({"json": "\ufeff" + json.dumps(SCHEMA, indent=2).replace("\n", "\r\n")}, fits(SCHEMA)),
    "object": ({"json_object": True}, fits({"type": "object"})),
    "compact": (
        {"json": PET, "disable_any_whitespace": True, "disable_additional_properties": True},
        matches(r'\{"kind":("cat"|"鯨 <think>"|null)\}'),
    ),
    "spaced": ({"json": {"const": [1]}, "whitespace_pattern": "\t"}, matches(r"\[\t?1\t?\]")),
    "regex": ({"regex": r"^\d{2,3}/[β-ω]+\.(com|org)$"}, matches(r"[0-9]{2,3}/[β-ω]+\.(com|org)")),
    "choice": ({"choice": CHOICES}, CHOICES.__contains__),
    "many choices": ({"choice": [f"n{number}" for number in range(3000)]}, matches(r"n[12]?\d{1,3}")),
    "lark": (
        {"grammar": '\ufeffstart: "<" <[315]> N "> " %json {"const": 7}\r\nN: /[a-c]{3}/\r\n'},
        matches("<｜DSML｜[a-c]{3}> 7"),
    ),
    "gbnf": ({"grammar": 'root ::= "a" digit digit?\r\ndigit ::= [0-9]\r\n'}, matches("a[0-9][0-9]?")),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_tokenizer(write_llama(tmp_path_factory.mktemp("llama"), vocab_size=VOCAB_SIZE + 14))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, async_scheduling=True, **SMALL, **speculative_options("ngram", 3, prompt_lookup_min=1)) as llm:
        yield llm


def params(llm, form, **more):
    """A random model needs a bias to close what it opens."""
    bias = {llm.get_tokenizer().encode(mark, False)[0]: 5.0 for mark in '"}].'}
    return SamplingParams(**{"structured_outputs": form, "max_tokens": 300, "seed": 1, "logit_bias": bias} | more)


@pytest.mark.parametrize("name", FORMS)
def test_the_answer_has_its_form_with_and_without_reasoning(llm, name):
    """Failure kind 19."""
    form, valid = FORMS[name]
    direct, reasoned = llm.generate(["Hi", THINKING], params(llm, form, n=2, thinking_token_budget=5), use_tqdm=False)
    assert [reply.token_ids.index(314) for reply in reasoned.outputs] == [5, 5]
    answers = [reply.text for reply in direct.outputs] + [it.text.split("</think>", 1)[1] for it in reasoned.outputs]
    assert all(map(valid, answers)), answers
    assert {reply.finish_reason for reply in direct.outputs + reasoned.outputs} == {"stop"}


def test_with_a_tokenizer_that_falls_back_on_bytes(tmp_path):
    with LLM(write_tokenizer(write_llama(tmp_path, vocab_size=VOCAB_SIZE), "metaspace"), **SMALL) as llm:
        form = StructuredOutputsParams(regex="hello (w|中文){3}<think>")
        [output] = llm.generate("hello", SamplingParams(structured_outputs=form, n=4, max_tokens=50), use_tqdm=False)
    assert all(re.fullmatch(form.regex, reply.text) for reply in output.outputs)


def test_a_bias_loses_to_the_grammar_and_limits_cut_it_short(llm):
    def reply(prompt="Hi", **more):
        [only] = llm.generate(prompt, params(llm, {"regex": "[xy]{3}z"}, **more), use_tqdm=False)[0].outputs
        return only.text, only.finish_reason

    x, y, z = llm.get_tokenizer().encode("xyz", False)
    assert reply(logit_bias={EOS: 100, x: -100, y: 50, z: -100}) == ("yyyz", "stop")
    assert reply(logit_bias={x: 100}, max_tokens=2) == ("xx", "length")
    assert reply(logit_bias={x: 100}, stop_token_ids=[z]) == reply(logit_bias={x: 100}, stop="z") == ("xxx", "stop")


def test_only_a_reply_without_a_form_can_end_inside_its_reasoning(llm):
    _, closer = llm.get_tokenizer().think_token_ids
    [x] = llm.get_tokenizer().encode("x", False)
    with_form = params(llm, {"regex": "x"}, logit_bias={EOS: 100, closer: 50})
    budgeted = params(llm, {"regex": "x"}, logit_bias={EOS: 100, x: 50}, thinking_token_budget=3)
    without_form = SamplingParams(logit_bias={EOS: 100}, thinking_token_budget=3)
    outputs = llm.generate([THINKING] * 3, [with_form, budgeted, without_form], use_tqdm=False)
    assert [output.outputs[0].token_ids for output in outputs] == [[closer, x, EOS], [x, x, x, closer, x, EOS], [EOS]]


def chained(length):
    links = {f"a{at}": {"$ref": f"#/$defs/a{at + 1}"} for at in range(length)}
    return {"$defs": links | {f"a{length}": {"type": "null"}}, "$ref": "#/$defs/a0"}


def nested(levels):
    return reduce(lambda inner, _: {"type": "array", "items": inner}, range(levels - 1), {"type": "null"})


REFUSED = [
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
    ({"json": nested(65)}, "more than 64 levels"),
    ({"json": nested(3000)}, "more than 64 levels"),
    ({"json": "[" * 100_000}, "more than 64 levels"),
    ({"json": {"description": "x" * 2**20}}, "the limit is 1048576"),
    ({"json": chained(5000)}, "lead too deep"),  # which crashes llguidance
    ({"regex": "(a"}, "regex cannot be enforced: unclosed group$"),
    ({"regex": "(?=a)a"}, "look-around"),
    ({"regex": "a\\"}, "lone backslash"),
    ({"regex": "\ud800"}, "Unicode"),
    ({"grammar": 'start: "a" missing'}, 'unknown name: "missing"'),
    ({"grammar": "start: <[9999]>"}, "9999"),
    ({"grammar": 'start: a "b"\na[max_tokens=3]: /a*/'}, "max_tokens"),
    ({"grammar": "root ::= missing"}, "missing"),
]


@pytest.mark.parametrize(("form", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_form_is_refused_by_name(llm, form, message):
    with pytest.raises(RequestError, match=message) as caught:
        llm.generate("Hi", SamplingParams(structured_outputs=form))
    assert caught.value.field == "structured_outputs" and "structured_outputs" in str(caught.value)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500


def test_the_deepest_schema_within_the_limit_is_served(llm):
    [output] = llm.generate("Hi", params(llm, {"json": nested(64)}), use_tqdm=False)
    assert fits(nested(64))(output.outputs[0].text)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 1}, "min_tokens"),
        ({"thinking_token_budget": 2, "min_tokens": 3, "stop_token_ids": [314]}, "min_tokens"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ],
)
def test_so_is_what_cannot_be_combined(llm, options, field):
    with pytest.raises(RequestError, match=field) as caught:
        llm.generate(THINKING, SamplingParams(**options))
    assert caught.value.field == field


@pytest.mark.parametrize(("field", "value"), [("structured_outputs", {"regex": "a"}), ("thinking_token_budget", 1)])
def test_both_need_a_tokenizer(field, value):
    with pytest.raises(RequestError, match=f"{field} needs a tokenizer"):
        InputProcessor(EngineLimits(100, 10, 5, (1,)), None, 0).create_request(
            Prompt([1]), SamplingParams(**{field: value})
        )


def test_a_grammar_that_compiles_for_too_long_holds_up_no_other_and_leaves_no_process(monkeypatch, folder):
    monkeypatch.setattr(grammar_trials, "MAX_CPU_S", 0.5)
    factory, before = (
        InputProcessor(EngineLimits(VOCAB_SIZE, 10, 5, ()), Tokenizer(folder), 0),
        psutil.Process().children(),
    )

    def create(regex, factory=factory):
        return factory.create_request(Prompt([5]), SamplingParams(structured_outputs={"regex": regex}))

    with ThreadPoolExecutor(1) as thread:
        costly = thread.submit(create, "a?" * 30_000)
        assert create("a").choices[0].sequence.constraints.grammar == "start: /a/"
        assert "over 0.5 s to compile" in str(costly.exception())
    [child] = {*psutil.Process().children()} - {*before}
    del factory, create, costly
    gc.collect()
    assert not child.is_running()


def test_a_trained_model_fills_in_a_schema(smollm2):
    llm = LLM(**SMALL | {"kv_cache_memory_bytes": "128M", "enforce_eager": True})
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    forms = {"json": schema}, {"choice": ["Rome", "Paris", "Oslo"]}
    questions = "Anna is 31 years old. Give her name and age as JSON.", "Name the capital of France in one word."
    with llm:
        person, city = llm.chat(
            [[{"role": "user", "content": question}] for question in questions],
            [SamplingParams(structured_outputs=form, temperature=0, max_tokens=40) for form in forms],
        )
    assert json.loads(person.outputs[0].text) == {"name": "Anna", "age": 31} and city.outputs[0].text == "Paris"
