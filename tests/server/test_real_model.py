"""Real weights, over HTTP, through the `openai` client, against `transformers`."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rorqual.config import DEFAULT_MODEL
from tests.support.servers import run_server

NEW_TOKENS = 20
QUESTIONS = ["What is the capital of France?", "Translate into Chinese, with an emoji: 你好, café 🐋"]
TEXTS = ["def fibonacci(n):", "Rorquals are the largest group of baleen whales. " * 7 + "They feed by"]


@pytest.fixture(scope="module")
def expected(smollm2):
    """For each prompt: its tokens, the reply's tokens, the reply's text, and each reply token's log-probability."""
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    results = {}
    for prompt in QUESTIONS + TEXTS:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        ids = (chat if prompt in QUESTIONS else tokenizer(prompt))["input_ids"]
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        inputs = torch.tensor([ids])
        output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=NEW_TOKENS, **options)
        reply = output.sequences[0, len(ids) :].tolist()
        logprobs = torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()
        text = tokenizer.decode(reply, skip_special_tokens=True)
        results[prompt] = (ids, reply, text, pytest.approx(logprobs, abs=1e-3))
    return results


@pytest.fixture(scope="module")
def client(smollm2):
    options = ["--dtype", "float32", "--max-num-batched-tokens", 48, "--kv-cache-memory-bytes", "512M"]
    with run_server(*options, "--no-enable-prefix-caching") as server:
        yield server.openai


def ask(client, prompt):
    options = {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": NEW_TOKENS}
    options["extra_body"] = {"return_token_ids": True}
    if prompt in TEXTS:
        [choice] = client.completions.create(prompt=prompt, logprobs=0, **options).choices
        return choice.prompt_token_ids, choice.token_ids, choice.text, choice.logprobs.token_logprobs
    messages = [{"role": "user", "content": prompt}]
    chunks = list(client.chat.completions.create(messages=messages, logprobs=True, stream=True, **options))
    parts = [chunk.choices[0] for chunk in chunks]
    tokens = [token for part in parts for token in part.token_ids]
    logprobs = [at.logprob for part in parts for at in part.logprobs.content]
    return chunks[0].prompt_token_ids, tokens, "".join(part.delta.content for part in parts), logprobs


@pytest.mark.parametrize("at_once", [1, 4], ids=["alone", "batched"])
def test_greedy_tokens_are_those_of_transformers(expected, client, at_once):
    with ThreadPoolExecutor(at_once) as pool:
        answers = list(pool.map(lambda prompt: ask(client, prompt), expected))
    assert answers == list(expected.values())


def test_messages_and_responses_give_the_same_text(expected, client):
    question, greedy = QUESTIONS[0], {"model": DEFAULT_MODEL, "extra_body": {"temperature": 0}}
    other = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="none", max_retries=0)
    message = other.messages.create(messages=[{"role": "user", "content": question}], max_tokens=NEW_TOKENS, **greedy)
    response = client.responses.create(input=question, max_output_tokens=NEW_TOKENS, **greedy)
    assert message.content[0].text == response.output_text == expected[question][2]


def test_a_required_tool_is_called_sensibly(client):
    parameters = {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    }
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": parameters}}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 60}
    [choice] = client.chat.completions.create(
        messages=messages, tools=[tool], tool_choice="required", **options
    ).choices
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"city": "Paris"}]
    assert choice.finish_reason == "tool_calls"
