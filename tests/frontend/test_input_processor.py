"""Tests the validation of sampling parameters and prompts, and the parameters and seeds that sequences get."""

import json
from dataclasses import fields

import numpy as np
import pytest

from rorqual import SamplingParams
from rorqual.errors import CheckpointError, RequestError
from rorqual.frontend.generation_config import read_sampling_defaults
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineLimits

LIMITS = EngineLimits(vocab_size=100, max_model_len=10, max_logprobs=5, eos_token_ids=(2, 500))


def create_processor(engine_seed=0):
    return InputProcessor(LIMITS, tokenizer=None, seed=engine_seed)


def build_engine_params(processor=None, prompt=(1,), **sampling_options):
    """Creates a request, and returns the `EngineSamplingParams` of each of its choices."""
    processor = processor or create_processor()
    request = processor.create_request(Prompt(list(prompt)), SamplingParams(**sampling_options))
    return [choice.sequence.sampling_params for choice in request.choices]


@pytest.mark.parametrize("field", [field.name for field in fields(SamplingParams)])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e300, -(2**70), object()], ids=type)
def test_every_field_refuses_extreme_values_and_foreign_types(field, value):
    with pytest.raises(RequestError, match=field) as exc_info:
        SamplingParams(**{field: value})
    assert exc_info.value.field == field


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
def test_values_beyond_the_limits_of_the_engine_are_refused(field, value):
    with pytest.raises(RequestError, match=field) as exc_info:
        build_engine_params(**{field: value})
    assert exc_info.value.field == field


def test_params_that_were_changed_after_construction_are_validated_again():
    params = SamplingParams()
    params.temperature = float("nan")
    with pytest.raises(RequestError, match="temperature"):
        create_processor().create_request(Prompt([1]), params)


def test_numpy_values_are_accepted():
    [params] = build_engine_params(
        temperature=np.float32(0.5), stop_token_ids=np.arange(2), logit_bias={np.int64(3): 1}
    )
    assert params.temperature == 0.5
    assert params.stop_token_ids == (0, 1, 2)  # Token 2 is the model's end-of-sequence token.
    assert params.logit_bias == {3: 1.0}


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_token_limits_are_lowered_to_what_fits_in_the_context(max_tokens):
    [params] = build_engine_params(prompt=[1] * 7, max_tokens=max_tokens, min_tokens=500)
    assert params.max_tokens == 3
    assert params.min_tokens == 3


def test_seeds_are_repeatable_and_differ_between_sequences():
    def create_seeds(processor, request_seed=None):
        return [params.seed for params in build_engine_params(processor, n=3, seed=request_seed)]

    processor = create_processor(engine_seed=0)
    other_processor = create_processor(engine_seed=1)

    # Without a seed of its own, a request depends on the engine's. With one, it does not.
    first_seeds = create_seeds(processor)
    assert first_seeds == create_seeds(create_processor(engine_seed=0))
    assert create_seeds(processor, request_seed=7) == create_seeds(other_processor, request_seed=7)

    all_seeds = [
        *first_seeds,
        *create_seeds(processor),
        *create_seeds(other_processor),
        *create_seeds(processor, request_seed=7),
        *create_seeds(processor, request_seed=8),
    ]
    assert len(set(all_seeds)) == 15
    assert all(0 <= seed < 2**63 for seed in all_seeds)


def test_defaults_come_from_the_generation_config(tmp_path):
    assert read_sampling_defaults(tmp_path) == {}

    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps({"temperature": 0.6, "top_k": None, "eos_token_id": 2}))
    assert read_sampling_defaults(tmp_path) == {"temperature": 0.6}

    path.write_text(json.dumps({"top_p": 7}))
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p"):
        read_sampling_defaults(tmp_path)
