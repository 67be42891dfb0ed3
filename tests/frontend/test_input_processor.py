import json
from dataclasses import fields

import numpy as np
import pytest

from rorqual import SamplingParams
from rorqual.errors import CheckpointError, RequestError
from rorqual.frontend.input_processor import InputProcessor, read_sampling_defaults
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineLimits

LIMITS = EngineLimits(vocab_size=100, max_model_len=10, max_logprobs=5, eos_token_ids=(2, 500))


def samplings(factory=None, prompt=(1,), **options):
    factory = factory or InputProcessor(LIMITS, None, seed=0)
    request = factory.create_request(Prompt(list(prompt)), SamplingParams(**options))
    return [choice.sequence.sampling_params for choice in request.choices]


@pytest.mark.parametrize("field", [field.name for field in fields(SamplingParams)])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e300, -(2**70), object()], ids=type)
def test_no_field_takes_a_wild_value(field, value):
    with pytest.raises(RequestError, match=field) as caught:
        SamplingParams(**{field: value})
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", []),
        ("prompt", [1] * 10),
        ("prompt", [100]),
        ("prompt", [-1]),
        ("logit_bias", {100: 1.0}),
        ("stop_token_ids", [100]),
        ("logprobs", 6),
        ("prompt_logprobs", 6),
        ("stop", "needs a tokenizer"),
    ],
)
def test_what_the_model_cannot_take_is_refused(field, value):
    with pytest.raises(RequestError, match=field) as caught:
        samplings(**{field: value})
    assert caught.value.field == field


def test_params_changed_after_construction_are_checked_again():
    params = SamplingParams()
    params.temperature = float("nan")
    with pytest.raises(RequestError, match="temperature"):
        InputProcessor(LIMITS, None, seed=0).create_request(Prompt([1]), params)


def test_numpy_values_are_taken():
    [sampling] = samplings(temperature=np.float32(0.5), stop_token_ids=np.arange(2), logit_bias={np.int64(3): 1})
    assert (sampling.temperature, sampling.stop_token_ids, sampling.logit_bias) == (0.5, (0, 1, 2), {3: 1.0})


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_the_reply_is_limited_to_the_room_in_the_context(max_tokens):
    [sampling] = samplings(prompt=[1] * 7, max_tokens=max_tokens, min_tokens=500)
    assert (sampling.max_tokens, sampling.min_tokens) == (3, 3)


def test_seeds():
    def seeds(factory, **options):
        return [sampling.seed for sampling in samplings(factory, n=3, **options)]

    first, twin, other = (InputProcessor(LIMITS, None, seed) for seed in (0, 0, 1))
    unseeded = seeds(first)
    assert unseeded == seeds(twin)
    assert seeds(first, seed=7) == seeds(other, seed=7)
    distinct = unseeded + seeds(first) + seeds(other) + seeds(first, seed=7) + seeds(first, seed=8)
    assert len(set(distinct)) == 15
    assert all(0 <= seed < 2**63 for seed in distinct)


def test_defaults_come_from_the_generation_config(tmp_path):
    assert read_sampling_defaults(tmp_path) == {}
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps({"temperature": 0.6, "top_k": None, "eos_token_id": 2}))
    assert read_sampling_defaults(tmp_path) == {"temperature": 0.6}
    path.write_text(json.dumps({"top_p": 7}))
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p"):
        read_sampling_defaults(tmp_path)
