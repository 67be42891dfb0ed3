"""Serves a trained model, SmolLM2, and compares what the official clients receive with `transformers`."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rorqual.config import DEFAULT_MODEL
from tests.support.servers import run_server

MAX_TOKENS = 20
CHAT_PROMPTS = ["What is the capital of France?", "Translate into Chinese, with an emoji: 你好, café 🐋"]
COMPLETION_PROMPTS = ["def fibonacci(n):", "Rorquals are the largest group of baleen whales. " * 7 + "They feed by"]


class Generation(NamedTuple):
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str
    logprobs: list[float]


@pytest.fixture(scope="module")
def expected(smollm2):
    """Maps each prompt to the greedy `Generation` of `transformers`."""
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)

    generations = {}
    for prompt in CHAT_PROMPTS + COMPLETION_PROMPTS:
        if prompt in CHAT_PROMPTS:
            encoding = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        else:
            encoding = tokenizer(prompt)
        prompt_token_ids = encoding["input_ids"]

        input_ids = torch.tensor([prompt_token_ids])  # [1, prompt_len] int64
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=MAX_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        token_ids = output.sequences[0, len(prompt_token_ids) :].tolist()
        logits = torch.cat(output.logits)  # [num_output_tokens, vocab_size] float32
        generations[prompt] = Generation(
            prompt_token_ids=prompt_token_ids,
            token_ids=token_ids,
            text=tokenizer.decode(token_ids, skip_special_tokens=True),
            logprobs=logits.log_softmax(-1).amax(-1).tolist(),
        )
    return generations


@pytest.fixture(scope="module")
def server(smollm2):
    # No model is named, so the server loads its default. The small token budget splits the long prompt into chunks.
    flags = [
        "--no-enable-prefix-caching",
        *("--dtype", "float32"),
        *("--max-num-batched-tokens", 48),
        *("--kv-cache-memory-bytes", "512M"),
    ]
    with run_server(*flags) as server:
        yield server


def generate(client, prompt):
    """Returns the server's greedy `Generation`, from a full completion or from a streamed chat completion."""
    fields = {
        "model": DEFAULT_MODEL,
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
        "extra_body": {"return_token_ids": True},
    }
    if prompt in COMPLETION_PROMPTS:
        [choice] = client.completions.create(prompt=prompt, logprobs=0, **fields).choices
        return Generation(
            prompt_token_ids=choice.prompt_token_ids,
            token_ids=choice.token_ids,
            text=choice.text,
            logprobs=choice.logprobs.token_logprobs,
        )

    messages = [{"role": "user", "content": prompt}]
    chunks = list(client.chat.completions.create(messages=messages, logprobs=True, stream=True, **fields))
    entries = [chunk.choices[0] for chunk in chunks]
    return Generation(
        prompt_token_ids=chunks[0].prompt_token_ids,
        token_ids=[token_id for entry in entries for token_id in entry.token_ids],
        text="".join(entry.delta.content for entry in entries),
        logprobs=[position.logprob for entry in entries for position in entry.logprobs.content],
    )


@pytest.mark.parametrize("concurrency", [pytest.param(1, marks=pytest.mark.slow), 4], ids=["alone", "batched"])
def test_greedy_output_matches_transformers(expected, server, concurrency):
    client = server.openai
    with ThreadPoolExecutor(concurrency) as pool:
        generations = list(pool.map(lambda prompt: generate(client, prompt), expected))

    for actual, reference in zip(generations, expected.values(), strict=True):
        assert actual.prompt_token_ids == reference.prompt_token_ids
        assert actual.token_ids == reference.token_ids
        assert actual.text == reference.text
        assert actual.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


def test_messages_and_responses_give_the_same_text(expected, server):
    prompt = CHAT_PROMPTS[0]
    fields = {"model": DEFAULT_MODEL, "extra_body": {"temperature": 0}}

    messages = [{"role": "user", "content": prompt}]
    message = server.anthropic.messages.create(messages=messages, max_tokens=MAX_TOKENS, **fields)
    assert message.content[0].text == expected[prompt].text

    response = server.openai.responses.create(input=prompt, max_output_tokens=MAX_TOKENS, **fields)
    assert response.output_text == expected[prompt].text


@pytest.mark.slow
def test_required_tool_is_called_with_sensible_arguments(server):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    completion = server.openai.chat.completions.create(
        model=DEFAULT_MODEL,
        messages=[{"role": "user", "content": "What is the weather in Paris?"}],
        tools=[{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}],
        tool_choice="required",
        temperature=0,
        max_tokens=60,
    )
    [choice] = completion.choices
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"city": "Paris"}]
    assert choice.finish_reason == "tool_calls"
