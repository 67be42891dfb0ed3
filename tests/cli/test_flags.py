"""Tests that engine flags, in vLLM's and SGLang's spellings, become the right `EngineConfig`."""

import pytest

from rorqual.cli.flags import build_engine_config
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from tests.support.cli import parse_command


def parse_engine_flags(flags):
    return build_engine_config(parse_command("serve", *flags.split()))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("my_org/my_model --max_model_len 64", {"model": "my_org/my_model", "max_model_len": 64}),
        ("--model=a_b --max-model-len=8K --dtype half", {"model": "a_b", "max_model_len": 8192, "dtype": "float16"}),
        ("--no-enable-prefix-caching --enforce_eager", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--no_async_scheduling --max-model-len -1", {"async_scheduling": False}),
        ('--hf_overrides={"num_hidden_layers":12}', {"hf_overrides": {"num_hidden_layers": 12}}),
        (
            "--cudagraph-capture-sizes 1 2 --swa-block-size 32",
            {"cudagraph_capture_sizes": (1, 2), "swa_block_size": 32},
        ),
        (
            "--hf_overrides.rope_scaling.type yarn --hf-overrides.tie_word_embeddings=True -sc.method mtp a.b",
            {
                "hf_overrides": {"rope_scaling": {"type": "yarn"}, "tie_word_embeddings": True},
                "speculative_config": {"method": "mtp"},
                "model": "a.b",
            },
        ),
        ("--model-path m --context-length 8 --page-size 4", {"model": "m", "max_model_len": 8, "block_size": 4}),
        (
            "--load-format instanttensor --expert-cache-bytes 2G",
            {"load_format": "safetensors", "expert_cache_bytes": 2 << 30},
        ),
        ("--tp-size 8 --ep-size 1", {"tensor_parallel_size": 8, "enable_expert_parallel": False}),
        ("-tp 8 --no-enable-expert-parallel", {"tensor_parallel_size": 8, "enable_expert_parallel": False}),
        ("-tp 8", {"tensor_parallel_size": 8, "enable_expert_parallel": None}),
        ("--gpu-memory-utilization .5 --tensor-parallel-size 1", {"gpu_memory_utilization": 0.5}),
        (
            "--tp-size 4 --ep-size 4 --enable-prefill-cp --cp-strategy interleave",
            {"prefill_context_parallel_size": 4, "enable_expert_parallel": True},
        ),
        (
            "-tp 2 -pcp 2 -ep",
            {"tensor_parallel_size": 2, "prefill_context_parallel_size": 2, "enable_expert_parallel": True},
        ),
    ],
)
def test_flags_become_options(flags, options):
    assert parse_engine_flags(flags) == EngineConfig(**options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-num-seqs many", "max_num_seqs"),
        ("--gpu-memory-utilization nan", "gpu_memory_utilization"),
        ("--dtype int8", "dtype"),
        ("--hf-overrides {a}", "hf-overrides.*not valid JSON"),
        ("--hf-overrides [1]", "hf_overrides"),
        ("--tp-size 4 --ep-size 2", "must be 1 or the number of ranks, 4"),
        ("--tp-size 4 --attn-cp-size 3", "must divide"),
        ("--enable-lora", "--enable-lora"),
        ("--hf-overrides {} --hf-overrides.a 1", "either as JSON or key by key"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 1", "already has a value"),
        ('--hf-overrides {"a":{"b":1,"b":2}}', "the key 'b' is repeated"),
        ('--hf-overrides.a {"b":1,"b":2}', "the key 'b' is repeated"),
        ("a --model b", "two models"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        parse_engine_flags(flags)


@pytest.mark.parametrize("flags", ["m --apikey sk-SECRET", "m --apikey=sk-SECRET", "m --apikey -SECRET1 SECRET"])
def test_the_value_of_an_unknown_flag_is_not_shown(flags):
    with pytest.raises(ConfigError, match="unrecognized arguments: --apikey") as caught:
        parse_engine_flags(flags)
    assert "SECRET" not in str(caught.value)


def test_the_help_shows_a_default_of_zero(capsys):
    with pytest.raises(SystemExit):
        parse_command("serve", "--help")
    seed_help = capsys.readouterr().out.rpartition("--seed N")[2].partition("\n  --")[0]
    assert "Default: 0." in " ".join(seed_help.split())
