"""Tests what the DSML parser makes of each kind of slip. In the markup here, `@` stands for the DSML token."""

import re

import pytest

from rorqual.text.chat.output_parser import OutputPart
from rorqual.text.tools.dsml_lexer import DSML_TOKEN
from rorqual.text.tools.dsml_parser import DsmlParser
from tests.support.tokenizers import collect_parts
from tests.text.tools.properties import DSML, THINK, THINK_END, Harness

FUNCTIONS = [
    {"name": "read", "parameters": {"properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}},
    {"name": "finish"},
    {"name": "patch", "parameters": {"properties": {"input": {"type": "string"}}}},
    {"name": "relay", "parameters": {"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"required": ["arguments"]}}}},
]

OPEN = '<@invoke name="read">\n'
CLOSE = "</@invoke>\n"
PATH_TAG = '<@parameter name="path" string="true">'
PATH = f"{PATH_TAG}a.py</@parameter>\n"
LINES = '<@parameter name="lines" string="false">5</@parameter>\n'
READ_A = OPEN + PATH + CLOSE
READ_B = READ_A.replace("a.py", "b.py")

CALL_A = ("read", {"path": "a.py"})
CALL_B = ("read", {"path": "b.py"})
CALL_WITH_LINES = ("read", {"path": "a.py", "lines": 5})
FINISH_CALL = ("finish", {})


def block(*calls):
    return f"\n\n<@tool_calls>\n{''.join(calls)}</@tool_calls>"


def invoke(name, *body):
    return f'<@invoke name="{name}">\n{"".join(body)}{CLOSE}'


def parameter(name, value, string="false"):
    return f'<@parameter name="{name}" string="{string}">{value}</@parameter>\n'


@pytest.fixture(scope="module", params=["v4", "v4.1"])
def parse(request, tmp_path_factory):
    """A function that returns the parts of a reply, and checks that it gives the same one character at a time."""
    harness = Harness(tmp_path_factory.mktemp("tokenizer"), request.param, FUNCTIONS)

    def parse(markup, thinks=False):
        if request.param == "v4.1":
            markup = re.sub("@(?:tool_)?(?=calls|inv|par)", "@ ", markup)
        text = markup.replace("@", DSML).replace("<think>", THINK).replace("</think>", THINK_END)
        parts = harness.parse([text], thinks=thinks)
        assert harness.parse(list(text), thinks=thinks) == parts
        return parts

    return parse


RECOVERED_CALLS = {
    "no </parameter> before a parameter": (block(OPEN, PATH_TAG, "a.py\n", LINES, CLOSE), [CALL_WITH_LINES]),
    "no </parameter> before </invoke>": (block(OPEN, PATH_TAG, "a.py\n", CLOSE), [CALL_A]),
    "no </parameter> after JSON": (block(READ_A.replace(PATH, PATH + LINES[:-14] + "\n")), [CALL_WITH_LINES]),
    "only one newline is dropped": (block(OPEN, PATH_TAG, "a\n\n", CLOSE), [("read", {"path": "a\n"})]),
    "a newline before </parameter> stays": (block(READ_A.replace(".py", "\n")), [("read", {"path": "a\n"})]),
    "no </invoke> before an invoke": (block(OPEN, PATH, READ_B), [CALL_A, CALL_B]),
    "no </invoke> before the end of the block": (block(OPEN, PATH), [CALL_A]),
    "no closing tag before an invoke": (block(OPEN, PATH_TAG, "a.py\n", READ_B), [CALL_A, CALL_B]),
    "no closing tag before a block": (f"{OPEN}{PATH_TAG}a.py\n<@tool_calls>\n{READ_B}", [CALL_A, CALL_B]),
    "no block": ("\n\n" + READ_A + READ_B, [CALL_A, CALL_B]),
    "no end of the block": ("\n\n<@tool_calls>\n" + READ_A, [CALL_A]),
    "self-closed invoke": (block('<@invoke name="finish"/>\n ', READ_A), [FINISH_CALL, CALL_A]),
    "self-closed invoke with a space": ('<@invoke name="finish" />', [FINISH_CALL]),
    "self-closed invoke that is closed again": (block('<@invoke name="finish"/>\n', CLOSE), [FINISH_CALL]),
    "self-closed parameter": (invoke("read", PATH_TAG[:-1], " />\n", LINES), [("read", {"path": "", "lines": 5})]),
    "doubled block": (block("<@tool_calls>\n", READ_A, "</@tool_calls>"), [CALL_A]),
    "doubled invoke": (block(OPEN, READ_A, CLOSE, READ_B), [CALL_A, CALL_B]),
    "doubled parameter tags": (invoke("read", PATH_TAG, PATH, "</@parameter>", LINES), [CALL_WITH_LINES]),
    "doubled parameter": (invoke("read", PATH, LINES, PATH), [CALL_WITH_LINES]),
    "closing tags cut short": (f"<@tool_calls>{OPEN}{PATH_TAG}a.py</@par\n{LINES}</@inv\n</@", [CALL_WITH_LINES]),
    "block cut short": ("\n\n<@\n" + READ_A + "</", [CALL_A]),
    "opening tags without >": (block(READ_A.replace('">', '"')), [CALL_A]),
    "closing tags without a slash": (f"<@tool_calls>{OPEN}{PATH_TAG}a.py<@parameter>{CLOSE}<@tool_calls>", [CALL_A]),
    "no quotes": (block(READ_A.replace('"', "")), [CALL_A]),
    "single quotes": (block(READ_A.replace('"', "'")), [CALL_A]),
    "no closing quotes": (block(re.sub('"(?=[ >])', "", READ_A)), [CALL_A]),
    "swapped attributes": (invoke("read", '<@parameter string="true" name = "path">a.py</@parameter>'), [CALL_A]),
    "type for string": (block(READ_A.replace('string="true"', 'type="string"')), [CALL_A]),
    "no string attribute": (
        invoke("read", '<@parameter name="path">7</@parameter><@parameter name="lines">5</@parameter>'),
        [("read", {"path": "7", "lines": 5})],
    ),
    "the block of V3.2": (block(READ_A).replace("tool_calls", "function_calls"), [CALL_A]),
    "the token without a bracket": (block(READ_A.replace(".py", "@")), [("read", {"path": "a｜DSML｜"})]),
    "spelled markup": (block(READ_A.replace(".py", "</｜DSML｜invoke>")), [("read", {"path": "a</｜DSML｜invoke>"})]),
    "think tokens in a value": (READ_A.replace("a.py", "<think></think>"), [("read", {"path": "<think></think>"})]),
    "think tokens between tags": (block("</think>", OPEN, "</think>", PATH, "<think>", CLOSE), [CALL_A]),
    "a JSON body": (invoke("read", '{"path": "a.py"}\n'), [CALL_A]),
    "a JSON body without </invoke>": (block(OPEN, ' {"path":\n"a.py"}\n', READ_B), [CALL_A, CALL_B]),
    "a wrapper": (invoke("read", parameter("arguments", '{"path": "a.py"}')), [CALL_A]),
    "a wrapper that is raw text": (invoke("read", parameter("input", '{"path": "a.py"}', "true")), [CALL_A]),
    "a wrapper that is a JSON string": (invoke("read", parameter("input", r'"{\"path\": \"a.py\"}"')), [CALL_A]),
    "a wrapper without a type": (invoke("read", '<@parameter name="input">{"path": "a.py"}</@parameter>'), [CALL_A]),
    "a wrapper in a wrapper": (invoke("read", parameter("arguments", '{"input": {"path": "a.py"}}')), [CALL_A]),
    "a wrapper in a JSON body": (invoke("read", '{"arguments": {"path": "a.py"}}'), [CALL_A]),
    "a wrapper of an unknown tool": (invoke("other", parameter("input", '{"a": 1}')), [("other", {"a": 1})]),
    "no wrapper: it is a property": (invoke("patch", parameter("input", "{}", "true")), [("patch", {"input": "{}"})]),
    "no wrapper: it is behind a $ref": (invoke("relay", parameter("arguments", "{}")), [("relay", {"arguments": {}})]),
    "no wrapper: it is no object": (invoke("read", parameter("input", "[1]")), [("read", {"input": [1]})]),
    "no wrapper: it is not alone": (
        invoke("read", parameter("input", "{}"), PATH),
        [("read", {"input": {}, "path": "a.py"})],
    ),
    "JSON that no client could send back": (
        invoke("other", parameter("a", "1e999"), parameter("b", r'"\ud800"'), parameter("c", "[" * 60 + "]" * 60)),
        [("other", {"a": "1e999", "b": r'"\ud800"', "c": "[" * 60 + "]" * 60})],
    ),
}


@pytest.mark.parametrize(("markup", "calls"), RECOVERED_CALLS.values(), ids=RECOVERED_CALLS)
def test_a_slip_with_a_plain_meaning_is_recovered(parse, markup, calls):
    parts = parse(markup)
    assert collect_parts(parts) == ("", "", calls)
    assert OutputPart("unreadable") not in parts


UNREADABLE_CALLS = {
    "prose in the name": '<@invoke name="read\nNo, I should list it first.">\n' + CLOSE,
    "a bracket in the name": invoke("read>x", PATH),
    "a quote in the name": invoke('read"x', PATH),
    "a long name": invoke("x" * 257),
    "a name that never ends": invoke("x" * 5000),
    "an empty name": invoke("", PATH),
    "no name": "<@invoke>\n" + PATH + CLOSE,
    "a name that is cut short": '<@invoke name="re\n' + PATH + CLOSE,
    "an invoke that is cut short": "<@\n\n" + CLOSE,
    "no invoke": PATH + LINES + CLOSE,
    "an unknown tag for invoke": '<@function name="read">\n{"path": "a.py"}\n</@function>\n',
    "prose as the body": invoke("read", "a.py\n"),
    "a list as the body": invoke("read", '["a.py"]\n'),
    "broken JSON as the body": invoke("read", '{"path": "a.py"\n'),
    "two objects as the body": invoke("read", "{} {}\n"),
    "JSON before a parameter": invoke("read", '{"lines": 5}\n', PATH),
    "JSON after a parameter": invoke("read", PATH, '{"lines": 5}\n'),
    "no opening tag of the first parameter": invoke("read", "a.py</@parameter>\n"),
    "no opening tag of a later parameter": invoke("read", PATH, "5</@parameter>\n"),
    "no opening tag of an object": invoke("read", '{"path": "a.py"}</@parameter>\n'),
    "a parameter without a name": invoke("read", '<@parameter string="true">a.py</@parameter>\n'),
    "a parameter that is cut short": invoke("read", '<@parameter name="paa.py</@parameter>\n'),
    "a parameter that runs into a >": invoke("read", '<@parameter name="pals > out</@parameter>\n'),
    "a parameter that runs into a tag": invoke("read", '<@parameter name="pa<p id="x">hi</@parameter>\n'),
    "a name that runs into a quote": invoke("read", '<@parameter name="pa1">hi</@parameter>\n'),
    "an attribute that runs into a quote": invoke("read", '<@parameter name="path" string="true1">hi</@parameter>\n'),
    "a value after a self-closed parameter": invoke("read", PATH.replace('">', '"/>')),
    "parameters after a self-closed invoke": READ_A.replace('">', '"/>', 1),
    "JSON after a self-closed invoke": '<@invoke name="read"/>\n{"path": "a.py"}\n' + CLOSE,
    "an argument as an attribute": '<@invoke name="read" path="a.py"/>\n',
    "a value as an attribute": invoke("read", '<@parameter name="path" value="a.py"/>\n'),
    "two names": '<@invoke name="read" name="finish">\n' + CLOSE,
    "two values for one parameter": invoke("read", PATH, PATH.replace("a.py", "c.py")),
    "a block in place of the body": OPEN + "<@tool_calls>\n" + PATH + CLOSE,
    "an unknown tag in a value": READ_A.replace("a.py", "a<@b>c"),
}


@pytest.mark.parametrize("markup", UNREADABLE_CALLS.values(), ids=UNREADABLE_CALLS)
def test_an_unreadable_call_is_reported_and_spares_the_rest(parse, markup):
    parts = parse("Before." + block(READ_B, markup, READ_B) + " After.")
    assert collect_parts(parts) == ("", "Before. After.", [CALL_B, CALL_B])
    assert OutputPart("unreadable") in parts
    assert {part.text for part in parts if part.kind == "name"} == {"read"}


@pytest.mark.parametrize("markup", ["\n\n<@tool_calls>\n", "\n\n<@", block("\n\n", CLOSE), OPEN, OPEN + PATH])
def test_a_call_that_is_announced_and_never_comes_is_reported(parse, markup):
    parts = parse(markup)
    assert collect_parts(parts) == ("", "", [])
    assert OutputPart("unreadable") in parts


def test_a_self_closed_call_does_not_get_the_parameters_of_a_call_without_a_name(parse):
    parts = parse(block('<@invoke name="finish"/>\n', PATH, CLOSE))
    assert collect_parts(parts) == ("", "", [FINISH_CALL])
    assert OutputPart("unreadable") in parts


@pytest.mark.parametrize(
    ("markup", "content", "calls"),
    [
        (block(READ_A) + "\nAnd one more." + block(READ_B), "And one more.", [CALL_A, CALL_B]),
        ("One." + block(READ_A) + "\n\nTwo.\n", "One.\n\nTwo.\n", [CALL_A]),
        (block(READ_A, "Then:\n", READ_B) + "\n", "Then:", [CALL_A, CALL_B]),
        ('<@invoke name="finish"/> Bye.', "Bye.", [FINISH_CALL]),
        ("Done." + block(), "Done.", []),
        ("Done.<@tool_calls/>", "Done.", []),
        ("It is</@parameter> 4.\n</@invoke>\n</@tool_calls>", "It is 4.", []),
        (block(CLOSE, READ_A), "", [CALL_A]),
        ("\n\n<@tool_calls>\nNever mind.", "Never mind.", []),
        ("<think>It is</think> 4.", "It is 4.", []),
        ("a @ b <｜DSML｜invoke> </", "a ｜DSML｜ b <｜DSML｜invoke> </", []),
    ],
)
def test_text_outside_calls_is_content_and_empty_markers_are_not(parse, markup, content, calls):
    parts = parse(markup)
    assert collect_parts(parts) == ("", content, calls)
    assert OutputPart("unreadable") not in parts


@pytest.mark.parametrize(
    ("markup", "content", "calls"),
    [
        ("Hm.</think>It is 4.</think> Done.", "It is 4. Done.", []),
        ("Hm.</think><think>It is 4.", "It is 4.", []),
        ("Hm.\n\n" + READ_A, "", [CALL_A]),
        ("Hm." + block(READ_A) + "\n</think>Done.", "Done.", [CALL_A]),
        ("Hm." + block("</think>", READ_A), "", [CALL_A]),
        ("Hm." + block(OPEN, "</think>", PATH, CLOSE), "", [CALL_A]),
        ("Hm." + block(invoke("read", '{"path": "</think>"}</think>')), "", [("read", {"path": "</think>"})]),
        ("Hm." + block() + "</think>Done.", "Done.", []),
        ("Hm." + OPEN + "No.</think>Done." + block(READ_A), "Done.", [CALL_A]),
    ],
)
def test_the_reasoning_ends_at_its_token_or_at_a_call(parse, markup, content, calls):
    assert collect_parts(parse(markup, thinks=True)) == ("Hm.", content, calls)


def test_a_string_value_is_streamed_as_it_arrives():
    parser = DsmlParser(FUNCTIONS)
    for tag in ['invoke name="patch">\n', 'parameter name="input" string="true">']:
        parser.push("<")
        parser.push_added_token(DSML_TOKEN)
        parts = parser.push(tag)
    assert parts[-2:] == [OutputPart("name", "patch"), OutputPart("arguments", '{"input": "')]

    assert parser.push('say "') == [OutputPart("arguments", 'say \\"')]
    # A final newline or bracket waits for the next token, which shows whether it belongs to the value.
    assert parser.push("é\n\n<") == [OutputPart("arguments", "é\\n")]
    assert parser.push("b") == [OutputPart("arguments", "\\n<b")]
