"""Tests that the number of tokens in each step changes neither the text of an output nor where it stops."""

import pytest

from rorqual import SamplingParams
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, TokenLogprobs
from rorqual.text.tokenizer import Tokenizer
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_tokenizer

pytestmark = pytest.mark.parametrize("tokens_per_step", [1, 2, 6, 100])

LIMITS = EngineLimits(vocab_size=VOCAB_SIZE, max_model_len=1000, max_logprobs=20, eos_token_ids=())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def stream(tokenizer, tokens_per_step):
    """A function that feeds a text's tokens to an `OutputProcessor`, and returns the deltas and the whole output."""

    def stream(text, **sampling_options):
        remaining = tokenizer.encode(text)
        sampling_options.setdefault("max_tokens", len(remaining))
        params = SamplingParams(logprobs=0, **sampling_options)
        request = InputProcessor(LIMITS, tokenizer, seed=0).create_request(Prompt(tokenizer.encode("Q:")), params)
        [choice] = request.choices

        deltas = []
        while not choice.output.finish_reason:
            token_ids = remaining[:tokens_per_step]
            remaining = remaining[tokens_per_step:]
            assert token_ids
            logprobs = [
                TokenLogprobs(token_id=token_id, logprob=-1.0, rank=1, top_token_ids=[], top_logprobs=[])
                for token_id in token_ids
            ]
            deltas.append(choice.process(EngineCoreOutput(choice.sequence.seq_id, token_ids, logprobs=logprobs)))

        output = choice.output
        assert "".join(delta.text for delta in deltas) == output.text
        assert [token_id for delta in deltas for token_id in delta.token_ids] == output.token_ids
        assert [position.token_id for position in output.logprobs] == output.token_ids
        return deltas, output

    return stream


@pytest.fixture
def generate(stream):
    """A function like `stream` that returns only the whole output."""

    def generate(text, **sampling_options):
        _, output = stream(text, **sampling_options)
        return output

    return generate


def test_characters_that_span_several_tokens_arrive_whole(generate):
    text = "🐋 中文 déjà 👩‍👩‍👧"
    output = generate(text)
    assert output.text == text
    assert output.finish_reason == "length"


def test_an_output_truncated_inside_a_character_ends_in_one_replacement_character(generate):
    assert generate("a🐋", max_tokens=3).text == "a\ufffd"


def test_the_earliest_stop_string_wins_over_the_first_listed_and_over_max_tokens(generate):
    output = generate("abXcYd", stop=["Y", "X"], max_tokens=5)
    assert output.text == "ab"
    assert output.finish_reason == "stop"
    assert output.stop_reason == "X"
    assert len(output.token_ids) == 3


def test_the_earlier_of_two_stop_strings_in_one_token_wins(generate):
    output = generate("a END!", stop=["D!", "N"])
    assert output.text == "a E"
    assert output.stop_reason == "N"


def test_a_stop_string_in_the_last_allowed_token_finishes_with_stop(generate):
    assert generate("abX", stop="X").finish_reason == "stop"


def test_a_stop_string_beyond_max_tokens_is_ignored(generate):
    output = generate("abcX", stop="X", max_tokens=3)
    assert output.text == "abc"
    assert output.finish_reason == "length"


@pytest.mark.parametrize("stop", ["xyz", "🐋🐋", "xxy"])
def test_no_part_of_a_stop_string_that_spans_tokens_is_streamed(generate, stop):
    output = generate(f"ax{stop}b", stop=stop)
    assert output.text == "ax"
    assert output.finish_reason == "stop"
    assert len(output.token_ids) == len(f"ax{stop}".encode())  # Each of these bytes is one token.


def test_a_stop_string_is_found_in_a_token_that_also_starts_the_next_character(generate):
    output = generate("中文字", stop="中")
    assert output.text == ""
    assert len(output.token_ids) == 3


@pytest.mark.parametrize(("text", "finish_reason"), [("axyb", "length"), ("axy", "length"), ("axy</s>", "stop")])
def test_a_partial_stop_string_is_emitted_in_full(generate, text, finish_reason):
    output = generate(text, stop="xyz")
    assert output.text == text.removesuffix("</s>")
    assert output.finish_reason == finish_reason


def test_text_that_cannot_start_a_stop_string_is_not_held_back(stream, tokens_per_step):
    deltas, _ = stream("abcdefg", stop="some long stop string")
    assert deltas[0].text == "abcdefg"[:tokens_per_step]


def test_the_stop_string_can_be_included_in_the_output(generate):
    assert generate("a END!b", stop="EN", include_stop_str_in_output=True).text == "a EN"


def test_stop_strings_within_min_tokens_are_ignored(generate):
    assert generate("XaXbXc", stop="X", min_tokens=3).text == "XaXb"


def test_a_stop_token_is_in_the_token_ids_but_not_in_the_text(generate, tokenizer):
    [stop_token_id] = tokenizer.encode("X")
    output = generate("aXb", stop_token_ids=[stop_token_id])
    assert output.text == "a"
    assert output.token_ids[1:] == [stop_token_id]
    assert output.stop_reason == stop_token_id


def test_the_eos_token_of_the_tokenizer_ends_the_output_unless_it_is_ignored(generate):
    output = generate("a</s>b", skip_special_tokens=False)
    assert output.text == "a"
    assert output.token_ids[-1] == EOS
    assert output.finish_reason == "stop"
    assert output.stop_reason is None

    assert generate("a</s>b", ignore_eos=True).text == "ab"
