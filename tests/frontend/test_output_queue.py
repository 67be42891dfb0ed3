"""Tests that `OutputQueue` merges a slow reader's backlog, and that a token's cost does not grow with the output."""

import asyncio

import pytest

from rorqual import SamplingParams
from rorqual.errors import EngineError
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.output_queue import MAX_MERGED_TOKENS, OutputQueue
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, TokenLogprobs
from rorqual.text.chat.conversation import ToolChoice
from rorqual.text.chat.output_parser import OutputParser, OutputPart
from rorqual.text.tokenizer import Tokenizer
from tests.support.allocations import measure_peak_bytes
from tests.support.tokenizers import VOCAB_SIZE, write_deepseek_tokenizer

LIMITS = EngineLimits(vocab_size=VOCAB_SIZE, max_model_len=1 << 20, max_logprobs=20, eos_token_ids=())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_deepseek_tokenizer(tmp_path_factory.mktemp("tokenizer")))


class ScriptedRequest:
    """One request and its queue, into which a test feeds tokens as the engine client would."""

    def __init__(self, tokenizer, stream=True, max_tokens=None, **sampling_options):
        self._tokenizer = tokenizer
        self._params = SamplingParams(max_tokens=max_tokens, **sampling_options)
        request = InputProcessor(LIMITS, tokenizer, seed=0).create_request(Prompt([40]), self._params)
        self.choices = request.choices
        self.queue = OutputQueue([request], stream)

    def generate(self, text, choice_idx=0):
        """Feeds the tokens of `text` to one choice, in one step for each token."""
        for token_id in self._tokenizer.encode(text):
            logprobs = None
            if self._params.logprobs is not None:
                token_logprobs = TokenLogprobs(
                    token_id=token_id,
                    logprob=-1.0,
                    rank=1,
                    top_token_ids=[token_id] * self._params.logprobs,
                    top_logprobs=[-1.0] * self._params.logprobs,
                )
                logprobs = [token_logprobs]
            self.put(EngineCoreOutput(seq_id=0, new_token_ids=[token_id], logprobs=logprobs), choice_idx)

    def put(self, core_output, choice_idx=0):
        choice = self.choices[choice_idx]
        self.queue.put(choice, choice.process(core_output))

    def read_deltas(self):
        return [delta for _, delta in iter(self.queue.get_nowait, None)]

    def read_texts(self):
        return [delta.text for delta in self.read_deltas()]


def test_the_backlog_of_each_choice_is_merged_into_one_delta(tokenizer):
    request = ScriptedRequest(tokenizer, n=2, max_tokens=4, logprobs=1)
    for first_digit, second_digit in zip("123", "456", strict=True):
        request.generate(first_digit, choice_idx=0)
        request.generate(second_digit, choice_idx=1)
    request.generate("7", choice_idx=1)

    first, second = request.read_deltas()
    assert first.text == "123"
    assert first.finish_reason is None
    assert second.text == "4567"
    assert second.finish_reason == "length"
    assert second.text_offsets == [0, 1, 2, 3]
    assert [position.token_id for position in second.logprobs] == second.token_ids
    assert request.queue.num_unfinished == 1


def test_a_waiting_reader_gets_each_token_at_once(tokenizer):
    async def main():
        request = ScriptedRequest(tokenizer)
        for digit in "123":
            reader = asyncio.create_task(request.queue.wait())
            await asyncio.sleep(0)
            assert not reader.done()

            request.generate(digit)
            await asyncio.sleep(0)
            assert reader.done()
            assert request.read_texts() == [digit]

    asyncio.run(main())


def test_reasoning_and_content_are_not_merged(tokenizer):
    request = ScriptedRequest(tokenizer)
    request.choices[0].parser = OutputParser(
        tokenizer, tokenizer.encode("<think>"), tool_format=None, tool_choice=ToolChoice(), has_grammar=False
    )
    request.generate("12</think>34")

    first, second = request.read_deltas()
    assert {part.kind for part in first.parts} == {"reasoning"}
    assert {part.kind for part in second.parts} == {"content"}


def test_a_long_backlog_is_split_into_deltas_of_bounded_size(tokenizer):
    num_top_logprobs = 15
    tokens_per_delta = MAX_MERGED_TOKENS // (1 + num_top_logprobs)
    request = ScriptedRequest(tokenizer, logprobs=num_top_logprobs)
    request.generate("1" * (3 * tokens_per_delta))
    assert [len(delta.token_ids) for delta in request.read_deltas()] == [tokens_per_delta] * 3


def test_text_is_read_before_the_error_that_follows_it(tokenizer):
    request = ScriptedRequest(tokenizer)
    request.generate("12")
    request.put(EngineCoreOutput(seq_id=0, new_token_ids=[], finish_reason="error", error="no token fits"))
    assert [(delta.text, delta.error) for delta in request.read_deltas()] == [("12", None), ("", "no token fits")]


def test_queued_text_is_read_before_an_engine_failure_is_raised(tokenizer):
    request = ScriptedRequest(tokenizer)
    request.generate("12")
    request.queue.fail(EngineError("dead"))

    asyncio.run(request.queue.wait())
    assert request.read_texts() == ["12"]
    with pytest.raises(EngineError, match="dead"):
        asyncio.run(request.queue.wait())


def test_other_choices_wait_until_the_first_brings_the_prompt_logprobs(tokenizer):
    request = ScriptedRequest(tokenizer, n=2, prompt_logprobs=0)
    request.generate("12", choice_idx=1)
    assert request.read_texts() == []
    request.generate("3", choice_idx=0)
    assert request.read_texts() == ["3", "12"]


def test_only_the_last_delta_is_queued_without_streaming(tokenizer):
    request = ScriptedRequest(tokenizer, stream=False, max_tokens=3)
    request.generate("123")
    assert [delta.finish_reason for delta in request.read_deltas()] == ["length"]
    assert request.choices[0].output.text == "123"


def test_a_token_does_not_copy_the_output_so_far(tokenizer):
    request = ScriptedRequest(tokenizer, stream=False)
    request.generate("1" * 600)
    output = request.choices[0].output
    assert len(output.parts) < 300  # Most of the 600 tokens' parts have been merged.

    # Any copy of this long part would show in the peak memory.
    long_text = "0" * 1_000_000
    output.parts.insert(0, OutputPart("content", long_text))
    assert measure_peak_bytes(lambda: request.generate("2" * 600)) < 200_000
    assert output.text == long_text + "1" * 600 + "2" * 600
