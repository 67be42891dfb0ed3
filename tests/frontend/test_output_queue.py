"""Joining a reader's backlog, and the cost of a long reply."""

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


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_deepseek_tokenizer(tmp_path_factory.mktemp("tokenizer")))


class Player:
    def __init__(self, tokenizer, streamed=True, **options):
        factory = InputProcessor(EngineLimits(VOCAB_SIZE, 1 << 20, 20, ()), tokenizer, seed=0)
        self.request = factory.create_request(Prompt([40]), SamplingParams(**{"max_tokens": None} | options))
        self.inbox = OutputQueue([self.request], streamed)
        self._tokenizer = tokenizer

    def say(self, text, index=0):
        """Each token comes in a step of its own."""
        top = self.request.params.logprobs
        for token in self._tokenizer.encode(text):
            scores = None if top is None else [TokenLogprobs(token, -1.0, 1, [token] * top, [-1.0] * top)]
            self.update(EngineCoreOutput(0, [token], logprobs=scores), index)

    def update(self, update, index=0):
        choice = self.request.choices[index]
        self.inbox.put(choice, choice.process(update))

    def read(self):
        return [reply for _, reply in iter(self.inbox.get_nowait, None)]


def test_each_choices_backlog_is_one_reply(tokenizer):
    player = Player(tokenizer, n=2, max_tokens=4, logprobs=1)
    for first, second in zip("123", "456", strict=True):
        player.say(first, 0)
        player.say(second, 1)
    player.say("7", 1)
    first, second = player.read()
    assert (first.text, first.finish_reason) == ("123", None)
    assert (second.text, second.finish_reason) == ("4567", "length")
    assert second.text_offsets == [0, 1, 2, 3]
    assert [at.token_id for at in second.logprobs] == second.token_ids
    assert player.inbox.num_unfinished == 1


def test_a_waiting_reader_gets_each_token_at_once(tokenizer):
    async def main():
        player = Player(tokenizer)
        for digit in "123":
            reader = asyncio.create_task(player.inbox.wait())
            await asyncio.sleep(0)
            assert not reader.done()
            player.say(digit)
            await asyncio.sleep(0)
            assert reader.done()
            assert [reply.text for reply in player.read()] == [digit]

    asyncio.run(main())


def test_reasoning_and_content_are_not_joined(tokenizer):
    player = Player(tokenizer)
    player.request.choices[0].parser = OutputParser(tokenizer, tokenizer.encode("<think>"), None, ToolChoice(), False)
    player.say("12</think>34")
    assert [{part.kind for part in reply.parts} for reply in player.read()] == [{"reasoning"}, {"content"}]


def test_a_long_backlog_is_read_in_bounded_replies(tokenizer):
    player = Player(tokenizer, logprobs=15)
    player.say("1" * (MAX_MERGED_TOKENS // 16 * 3))
    assert [len(reply.token_ids) for reply in player.read()] == [MAX_MERGED_TOKENS // 16] * 3


def test_text_before_an_error_is_read_first(tokenizer):
    player = Player(tokenizer)
    player.say("12")
    player.update(EngineCoreOutput(0, [], "error", error="no token fits"))
    assert [(reply.text, reply.error) for reply in player.read()] == [("12", None), ("", "no token fits")]


def test_text_before_the_engines_death_is_read_first(tokenizer):
    player = Player(tokenizer)
    player.say("12")
    player.inbox.fail(EngineError("dead"))
    asyncio.run(player.inbox.wait())
    assert [reply.text for reply in player.read()] == ["12"]
    with pytest.raises(EngineError, match="dead"):
        asyncio.run(player.inbox.wait())


def test_later_choices_wait_for_the_prompts_scores(tokenizer):
    player = Player(tokenizer, n=2, prompt_logprobs=0)
    player.say("12", 1)
    assert player.read() == []
    player.say("3", 0)
    assert [reply.text for reply in player.read()] == ["3", "12"]


def test_a_reader_of_whole_answers_gets_only_the_end(tokenizer):
    player = Player(tokenizer, streamed=False, max_tokens=3)
    player.say("123")
    assert [reply.finish_reason for reply in player.read()] == ["length"]
    assert player.request.choices[0].output.text == "123"


def test_a_token_does_not_copy_the_reply_so_far(tokenizer):
    player = Player(tokenizer, streamed=False)
    player.say("1" * 600)
    reply = player.request.choices[0].output
    assert len(reply.parts) < 300
    reply.parts.insert(0, OutputPart("content", "0" * 1_000_000))
    assert measure_peak_bytes(lambda: player.say("2" * 600)) < 200_000
    assert reply.text == "0" * 1_000_000 + "1" * 600 + "2" * 600
