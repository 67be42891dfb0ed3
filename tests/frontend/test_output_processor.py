"""Scripted token streams: text that spans tokens, and stop rules when a step brings several."""

import pytest

from rorqual import SamplingParams
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, TokenLogprobs
from rorqual.text.tokenizer import Tokenizer
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_tokenizer

pytestmark = pytest.mark.parametrize("per_step", [1, 2, 6, 100])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def play(tokenizer, per_step):
    def play(script, **options):
        """Returns the deltas' texts and the whole reply. By default the script ends at the token limit."""
        tokens = tokenizer.encode(script)
        params = SamplingParams(**{"max_tokens": len(tokens), "logprobs": 0} | options)
        factory = InputProcessor(EngineLimits(VOCAB_SIZE, 1000, 20, ()), tokenizer, seed=0)
        [choice] = factory.create_request(Prompt(tokenizer.encode("Q:")), params).choices
        deltas = []
        while not choice.output.finish_reason:
            step, tokens = tokens[:per_step], tokens[per_step:]
            assert step
            scores = [TokenLogprobs(token, -1.0, 1, [], []) for token in step]
            deltas.append(choice.process(EngineCoreOutput(choice.sequence.seq_id, step, logprobs=scores)))
        reply = choice.output
        assert "".join(delta.text for delta in deltas) == reply.text
        assert [token for delta in deltas for token in delta.token_ids] == reply.token_ids
        assert [at.token_id for at in reply.logprobs] == reply.token_ids
        return [delta.text for delta in deltas], reply

    return play


def test_characters_that_span_tokens_arrive_whole(play):
    text = "🐋 中文 déjà 👩‍👩‍👧"
    _, reply = play(text)
    assert (reply.text, reply.finish_reason) == (text, "length")


def test_a_reply_cut_inside_a_character_ends_in_one_mark(play):
    assert play("a🐋", max_tokens=3)[1].text == "a\ufffd"


def test_the_earliest_stop_wins_over_the_first_listed_and_over_the_limit(play):
    _, reply = play("abXcYd", stop=["Y", "X"], max_tokens=5)
    assert (reply.text, reply.finish_reason, reply.stop_reason, len(reply.token_ids)) == ("ab", "stop", "X", 3)


def test_the_earliest_of_two_stops_in_one_token_wins(play):
    _, reply = play("a END!", stop=["D!", "N"])
    assert (reply.text, reply.stop_reason) == ("a E", "N")


def test_a_stop_on_the_last_allowed_token_is_a_stop(play):
    assert play("abX", stop="X")[1].finish_reason == "stop"


def test_a_stop_beyond_the_limit_is_not_seen(play):
    _, reply = play("abcX", stop="X", max_tokens=3)
    assert (reply.text, reply.finish_reason) == ("abc", "length")


@pytest.mark.parametrize("stop", ["xyz", "🐋🐋", "xxy"])
def test_no_part_of_a_stop_that_spans_tokens_is_streamed(play, stop):
    _, reply = play(f"ax{stop}b", stop=stop)
    assert (reply.text, reply.finish_reason, len(reply.token_ids)) == ("ax", "stop", 2 + len(stop.encode()))


def test_a_stop_is_found_in_a_token_that_also_begins_a_character(play):
    _, reply = play("中文字", stop="中")
    assert (reply.text, len(reply.token_ids)) == ("", 3)


@pytest.mark.parametrize(("script", "reason"), [("axyb", "length"), ("axy", "length"), ("axy</s>", "stop")])
def test_a_near_miss_is_released_in_full(play, script, reason):
    _, reply = play(script, stop="xyz")
    assert (reply.text, reply.finish_reason) == (script.removesuffix("</s>"), reason)


def test_text_that_cannot_begin_a_stop_is_not_held(play, per_step):
    deltas, _ = play("abcdefg", stop="some long stop string")
    assert deltas[0] == "abcdefg"[:per_step]


def test_the_stop_can_be_included(play):
    assert play("a END!b", stop="EN", include_stop_str_in_output=True)[1].text == "a EN"


def test_min_tokens_passes_over_early_stops(play):
    assert play("XaXbXc", stop="X", min_tokens=3)[1].text == "XaXb"


def test_a_stop_token_is_counted_but_not_shown(play, tokenizer):
    [x] = tokenizer.encode("X")
    _, reply = play("aXb", stop_token_ids=[x])
    assert (reply.text, reply.token_ids[1:], reply.stop_reason) == ("a", [x], x)


def test_the_tokenizers_end_of_sequence_stops_unless_ignored(play):
    _, reply = play("a</s>b", skip_special_tokens=False)
    assert (reply.text, reply.token_ids[-1], reply.finish_reason, reply.stop_reason) == ("a", EOS, "stop", None)
    assert play("a</s>b", ignore_eos=True)[1].text == "ab"
