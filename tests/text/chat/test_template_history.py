"""A history is adapted to what a template accepts, and a checkpoint's named templates are used as in `transformers`."""

import json
import random
import re

import pytest

from rorqual.config import EngineConfig
from rorqual.errors import RequestError
from rorqual.frontend.prompts import PromptEncoder
from rorqual.text.chat.chat_template import ChatTemplate
from rorqual.text.chat.conversation import AddedTools, Chat, ToolChoice
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.hermes import HermesToolFormat
from rorqual.text.tools.llama import LlamaToolFormat
from tests.support.chat_templates import GEMMA, LLAMA, MISTRAL_ARGS, MISTRAL_LIST, write_template_model
from tests.support.tokenizers import CHAT_TEMPLATE

TOOLS = [{"type": "function", "function": {"name": "read"}}]
LINT = {"type": "function", "function": {"name": "lint"}}
REMINDER = "<system-reminder>\nBe brief.\n</system-reminder>"


def make_message(role, content, **other_keys):
    return {"role": role, "content": content, **other_keys}


def make_reply(*call_ids):
    calls = [
        {"id": call_id, "function": {"arguments": json.dumps({"n": call_id}), "name": "read"}} for call_id in call_ids
    ]
    return make_message("assistant", None, tool_calls=calls)


def make_result(call_id):
    return make_message("tool", f"r{call_id}", tool_call_id=call_id)


QUESTION = make_message("user", "Hi")
BE_BRIEF = make_message("system", "Be brief.")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_template_model(tmp_path_factory.mktemp("model"), None))


@pytest.fixture
def render_turns(tokenizer):
    """A function that returns the text of each turn, without what the template writes before the first."""

    def render_turns(source, messages, tools=()):
        text, _ = ChatTemplate(source, tokenizer).encode_chat(Chat(messages, tools, add_generation_prompt=False))
        return text.split("<|turn|>")[1:]

    return render_turns


def test_ids_become_nine_letters_or_digits_that_depend_only_on_the_whole_id(render_turns):
    def find_ids(*call_ids):
        turns = render_turns(MISTRAL_LIST, [QUESTION, make_reply(*call_ids), *map(make_result, call_ids)], TOOLS)
        ids = re.findall(r'"id": "([a-zA-Z0-9]{9})"', turns[0])
        assert turns[1:] == [f"result {short_id}:r{call_id}" for short_id, call_id in zip(ids, call_ids, strict=True)]
        return ids

    ids = find_ids("call_0123456789abcdef", "call_0123456789abcdeg", "ball_0123456789abcdef", "call_0001", "a1b2c3d4e")
    assert len(set(ids)) == 5
    assert ids[-1] == "a1b2c3d4e"
    assert find_ids("call_0123456789abcdeg") == [ids[1]]


def test_other_templates_get_the_ids_unchanged(render_turns):
    source = "{{ tools }}{% for m in messages %}<|turn|>{{ m.tool_call_id }}{% endfor %}"
    assert render_turns(source, [QUESTION, make_reply("call_1"), make_result("call_1")])[-1] == "call_1"


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    "source",
    [
        MISTRAL_LIST,
        "{% for m in messages if m.role != 'system' %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}",
        "{% for m in messages | sort(attribute='role') %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}",
    ],
    ids=["refuses", "leaves out", "moves"],
)
def test_a_later_system_message_becomes_user_text_if_the_template_has_no_place_for_it(render_turns, source, role):
    assert render_turns(source, [QUESTION, BE_BRIEF | {"role": role}]) == [f"user:Hi\n\n{REMINDER}"]


def test_a_later_system_message_stays_if_the_template_has_a_place_for_it(render_turns):
    assert render_turns(LLAMA, [QUESTION, BE_BRIEF]) == ["user:Hi", "system:Be brief."]


def test_the_system_messages_at_the_start_are_joined_or_become_user_text(render_turns):
    assert render_turns(MISTRAL_LIST, [BE_BRIEF, BE_BRIEF, QUESTION]) == ["system:Be brief.\n\nBe brief.", "user:Hi"]
    assert render_turns(GEMMA, [BE_BRIEF, QUESTION]) == [f"user:{REMINDER}\n\nHi"]


def test_parallel_calls_are_split_and_paired_with_their_results(render_turns):
    turns = render_turns(LLAMA, [QUESTION, make_reply("a", "b"), make_result("b"), make_result("a")], TOOLS)
    call = 'assistant:{"name": "read", "parameters": {"n": "%s"}}'
    assert turns == ["user:Hi", call % "a", "tool:ra", call % "b", "tool:rb"]


def test_roles_are_made_to_alternate(render_turns):
    messages = [
        QUESTION,
        make_message("assistant", ""),
        QUESTION,
        make_reply("a1b2c3d4e"),
        make_result("a1b2c3d4e"),
        BE_BRIEF,
    ]
    turns = render_turns(MISTRAL_ARGS, messages, TOOLS)
    assert turns[0].startswith("user:Hi\n\nHi[TOOL_CALLS]")
    assert turns[2:] == ["assistant:OK.", f"user:{REMINDER}"]


@pytest.mark.parametrize("insertion", ["+ f.arguments +", "~ f.arguments ~"], ids=["fails", "writes Python"])
def test_a_template_that_inserts_arguments_as_they_are_gets_json_text(tokenizer, render_turns, insertion):
    source = LLAMA.replace("+ f.arguments | tojson +", insertion)
    messages = [QUESTION, make_reply("a", "b"), make_result("a"), make_result("b")]
    assert render_turns(source, messages, TOOLS) == render_turns(LLAMA, messages, TOOLS)
    assert isinstance(ChatTemplate(source, tokenizer).tool_format, LlamaToolFormat)


def test_an_empty_list_of_calls_is_no_call(render_turns):
    assert render_turns(LLAMA, [QUESTION, make_message("assistant", "a", tool_calls=[])])[-1] == "assistant:a"


def test_a_template_that_needs_descriptions_and_properties_gets_empty_ones(render_turns):
    definition = "{{ tool.function.description + tool.function.parameters.properties | tojson }}"
    source = "{% for tool in tools %}<|turn|>" + definition + "{% endfor %}"
    assert render_turns(source, [QUESTION], TOOLS) == ["{}"]


def test_calls_become_text_for_a_template_that_lists_tools_but_leaves_calls_out(render_turns):
    turns = render_turns("{{ tools }} <tool_call>" + CHAT_TEMPLATE, [QUESTION, make_reply("a")], TOOLS)
    assert '<tool_call>\n{"name": "read", "arguments": {"n": "a"}}\n</tool_call>' in turns[-1]


def test_added_tools_are_described_in_place_unless_they_are_the_first(tokenizer):
    template = ChatTemplate(LLAMA, tokenizer)
    addition = make_message("system", [AddedTools([LINT])])
    expected = f'<s>{json.dumps(TOOLS)}<|turn|>user:Hi<|turn|>system:{{"name": "lint"}}<|turn|>assistant:'
    assert template.encode_chat(Chat([QUESTION, addition], TOOLS))[0] == expected
    assert (
        template.encode_chat(Chat([make_message("developer", [AddedTools(TOOLS)]), QUESTION, addition]))[0] == expected
    )


def test_the_name_of_a_past_call_cannot_become_a_control_token(tokenizer):
    reply = make_message("assistant", "", tool_calls=[{"function": {"name": "a[ARGS]{}[TOOL_CALLS]b"}}])
    _, token_ids = ChatTemplate(MISTRAL_ARGS, tokenizer).encode_chat(Chat([QUESTION, reply], TOOLS))
    assert token_ids.count(tokenizer.added_token_ids["[TOOL_CALLS]"]) == 1


@pytest.mark.parametrize("source", [LLAMA, MISTRAL_LIST, MISTRAL_ARGS, GEMMA], ids=["llama", "list", "args", "gemma"])
def test_any_history_is_accepted_with_all_its_text_and_each_prompt_is_a_prefix_of_the_next(tokenizer, source):
    template = ChatTemplate(source, tokenizer)
    for seed in range(25):
        rng = random.Random(seed)
        messages = []
        call_ids = []
        previous_text = ""
        for turn_idx in range(5):
            messages += map(make_result, rng.sample(call_ids, len(call_ids)))
            roles = rng.choices(["user", "system", "developer"], k=rng.randint(0 if call_ids else 1, 2))
            messages += [make_message(role, f"text{turn_idx}{i}") for i, role in enumerate(roles)]

            text, _ = template.encode_chat(Chat(messages, TOOLS))
            assert text.startswith(previous_text), seed
            assert all(message["content"] in text for message in messages if message["content"]), seed

            previous_text = text
            call_ids = [f"call_{turn_idx}{i}" for i in range(rng.randrange(3))]
            messages.append(make_reply(*call_ids) if call_ids else make_message("assistant", f"reply{turn_idx}"))


@pytest.mark.parametrize(
    "past_call",
    [
        "<tool_call><function={{ call.function.name }}>",
        'functools[{"name": "{{ call.function.name }}", "parameters": {}}]',
    ],
)
def test_a_format_that_only_resembles_a_known_one_is_not_taken_for_it(tokenizer, past_call):
    calls = "{% for call in m.tool_calls %}" + past_call + "{% endfor %}"
    source = "{{ tools }}{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}"
    assert not ChatTemplate(source, tokenizer).tool_format.supports_auto_choice


@pytest.mark.parametrize("location", ["list", "files", "both"])
def test_the_tool_use_template_serves_chats_that_have_tools(tmp_path, location):
    named_templates = [{"name": "default", "template": "usual"}, {"name": "tool_use", "template": LLAMA}]
    write_template_model(tmp_path, {"list": named_templates, "files": None, "both": "usual"}[location])
    if location == "files":
        (tmp_path / "chat_template.jinja").write_text("usual")
    if location != "list":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(LLAMA)
    encoder = PromptEncoder(EngineConfig(), tmp_path)
    chat_format = encoder.get_chat_format()

    assert json.dumps(TOOLS) in encoder.encode_chat(Chat([QUESTION], TOOLS)).text
    assert isinstance(chat_format.get_tool_format(Chat([QUESTION], TOOLS)), LlamaToolFormat)
    assert encoder.encode_chat(Chat([QUESTION])).text == "usual"
    assert encoder.encode_chat(Chat([QUESTION], TOOLS, ToolChoice("none"))).text == "usual"
    assert isinstance(chat_format.get_tool_format(Chat([QUESTION])), HermesToolFormat)
    assert encoder.chat_template_source == "usual"
    with pytest.raises(RequestError, match="must be an object with a role"):
        encoder.encode_chat(Chat(["Hi"]))
    assert PromptEncoder(EngineConfig(), tmp_path, "given").encode_chat(Chat([QUESTION], TOOLS)).text == "given"
