"""A history is never refused for its media or for the names of its calls, and no billing header reaches a prompt."""

import pytest

from rorqual.config import EngineConfig
from rorqual.errors import RequestError
from rorqual.frontend.prompts import PromptEncoder
from rorqual.text.chat import media
from rorqual.text.chat.conversation import AddedTools, Chat, ToolChoice, qualify_tool_name
from tests.support.chat_templates import LLAMA
from tests.support.scripted import write_deepseek_text_files

HEADER = "x-anthropic-billing-header: cch=1a2b3;"
QUESTION = {"role": "user", "content": "Hi"}
READ = {"function": {"name": "read"}}
LINT = {"function": {"name": "lint"}}


def make_text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def list_contents(messages, **options):
    return [message["content"] for message in Chat(messages, **options).normalize_messages("\n\n")]


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"{HEADER}\nYou fix bugs.", ["You fix bugs."]),
        (f"{HEADER}\r\nYou fix bugs.", ["You fix bugs."]),
        (f"a\n{HEADER}\n{HEADER}\nb", ["a\nb"]),
        (make_text_parts("a", HEADER, f"{HEADER}\nb"), ["a\n\nb"]),
        (HEADER, []),
        (make_text_parts(f"{HEADER}\n\n"), []),
        (f"Never send {HEADER}", [f"Never send {HEADER}"]),
        ("", [""]),
    ],
)
def test_billing_headers_are_removed_from_system_text(role, content, expected):
    assert list_contents([{"role": role, "content": content}, QUESTION]) == [*expected, "Hi"]


@pytest.mark.parametrize("role", ["user", "tool", "assistant"])
def test_other_messages_keep_their_billing_headers(role):
    assert list_contents([{"role": role, "content": f"{HEADER}\na"}]) == [f"{HEADER}\na"]


def test_a_chat_of_only_a_billing_header_still_has_a_message():
    assert list_contents([{"role": "system", "content": HEADER}]) == [""]


def test_media_become_placeholders_with_one_warning(caplog):
    media._warn_once.cache_clear()
    image = {"type": "image_url", "image_url": {"url": "not even a URL"}}
    messages = [
        {"role": "user", "content": [*make_text_parts("See"), image]},
        {"role": "tool", "content": [{"type": "file"}]},
    ]

    assert list_contents(messages) == ["See\n\n[Unsupported Image]", "[Unsupported Document]"]
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("name", "shown_name"), [("read\nNo.", "read_No."), ("", ""), ("r" * 300, "r" * 300), ('a"><b', "a___b")]
)
def test_a_past_call_may_have_any_name_but_cannot_forge_markup_with_it(name, shown_name):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": name}}]}
    [normalized] = Chat([message]).normalize_messages("")
    assert normalized["tool_calls"] == [{"function": {"name": shown_name}}]
    assert message["tool_calls"] == [{"function": {"name": name}}]


def test_the_names_of_definitions_are_checked_wherever_they_stand():
    tool = {"function": {"name": "read\nNo."}}
    with pytest.raises(RequestError, match="a tool is named"):
        Chat([QUESTION], [tool]).get_functions()
    with pytest.raises(RequestError, match="a tool is named"):
        list_contents([{"role": "tool", "content": [AddedTools([tool])]}])


def test_an_added_tool_is_described_once_unless_its_definition_changes():
    new_lint = {"function": {"name": "lint", "strict": True}}
    messages = [{"role": "tool", "content": [AddedTools([tool], "lint")]} for tool in (LINT, LINT, new_lint)]
    assert list_contents(messages) == ['{"name": "lint"}', "lint", '{"name": "lint", "strict": true}']

    chat = Chat(messages, [READ], deferred_tools=[LINT])
    assert chat.get_callable_functions() == [READ["function"], new_lint["function"]]


def test_added_tools_are_hidden_like_all_others_if_none_may_be_called():
    messages = [{"role": "tool", "content": [AddedTools([LINT], "lint")]}]
    assert list_contents(messages, tool_choice=ToolChoice("none")) == ["lint"]
    assert Chat(messages, tool_choice=ToolChoice("none")).get_callable_functions() == []


@pytest.mark.parametrize(
    ("namespace", "separator", "expected"),
    [
        ("fs", "::", "fs::read"),
        ("fs__", "::", "fs__::read"),
        ("fs", "__", "fs__read"),
        ("fs__", "__", "fs__read"),
        ("", "::", "read"),
    ],
)
def test_a_namespace_is_joined_to_a_name_as_in_the_recipe(namespace, separator, expected):
    assert qualify_tool_name(namespace, "read", separator) == expected


@pytest.mark.parametrize("chat_template", [None, LLAMA], ids=["deepseek", "jinja"])
def test_half_of_a_surrogate_pair_is_refused_only_in_what_the_user_has_just_written(tmp_path, chat_template):
    encoder = PromptEncoder(EngineConfig(), write_deepseek_text_files(tmp_path), chat_template)
    call = {"id": "a", "function": {"name": "read", "arguments": r'{"path": "call\ud83d"}'}}
    messages = [
        {"role": "user", "content": "earlier\ud83d"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "result\ud83d"},
        {"role": "user", "content": make_text_parts("part\ude00", "Go on.")},
    ]
    tools = [{"function": {"name": "read", "description": "tool\ud83d"}}]

    text = encoder.encode_chat(Chat(messages, tools)).text
    for place in ("earlier", "call", "result", "part", "tool"):
        assert f"{place}\ufffd" in text
    with pytest.raises(RequestError, match="surrogate"):
        encoder.encode_chat(Chat(messages[:1]))


def test_references_to_a_tool_that_was_defined_twice_do_not_compare_its_schema_again():
    class CountedSchema(dict):
        num_comparisons = 0

        def __eq__(self, other):
            CountedSchema.num_comparisons += 1
            return super().__eq__(other)

    first, second = ({"function": {"name": "lint", "parameters": CountedSchema()}} for _ in range(2))
    list_contents([{"role": "user", "content": [AddedTools([first]), *[AddedTools([second])] * 10]}])
    assert CountedSchema.num_comparisons == 1
