"""What is accepted from vLLM is accepted by `LLM` and by every command that starts or plans an engine."""

import json
import shlex
from pathlib import Path

import pytest

from rorqual import LLM, SamplingParams, compat
from rorqual.cli.compat import apply_compat_flags
from rorqual.cli.flags import build_engine_config, normalize_arguments
from rorqual.cli.main import build_parser
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError, RequestError
from rorqual.frontend import llm
from tests.support.checkpoints import DEEPSEEK, LLAMA, QUANTIZED, write_config
from tests.support.servers import write_chat_model

COMMANDS = "serve", "plan", "bench latency", "bench throughput", "bench forward"
V41_SPECULATION = {
    "method": "dspark",
    "num_speculative_tokens": 5,
    "draft_sample_method": "probabilistic",
    "rejection_sample_method": "block",
    "enable_adaptive_verification": True,
}
V4 = (
    "--trust-remote-code --kv-cache-dtype fp8 --block-size 256 --tokenizer-mode deepseek_v4 --enable-auto-tool-choice "
    "--tool-call-parser deepseek_v4 --reasoning-parser deepseek_v4 --reasoning-config.reasoning_end_str= "
)
V41 = (
    "--tokenizer-mode deepseek_v41 --tool-call-parser deepseek_v41 --enable-auto-tool-choice --language-model-only "
    f"--reasoning-parser deepseek_v41 --speculative-config '{json.dumps(V41_SPECULATION)}' "
)
RECIPES = [
    V4 + "-ep -dp 4 --no-enable-flashinfer-autotune --attention_config.use_fp4_indexer_cache True --max-model-len auto",
    V4 + "--load-format instanttensor --moe-backend b12x --default-chat-template-kwargs.thinking=true -sc "
    """'{"method":"dspark","num_speculative_tokens":5,"attention_backend":"B12X_MLA_SPARSE"}'""",
    V4 + """-tp 8 -ep --speculative-config '{"method":"dspark","num_speculative_tokens":7}'""",
    V41 + """-tp 8 --engram-config '{"cpu_offload":true}' --max-num-batched-tokens 4096 --mm-encoder-tp-mode data""",
    V41 + "--served-model-name m --host 0.0.0.0 --port 8000 -tp 4 --no-swa-bounded-replay --disable-uvicorn-access-log "
    """--attention-config '{"indexer_kv_dtype":"mxfp4","indexer_sparse_logits":true}' --no-enable-lora""",
]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    write_config("v4", DEEPSEEK | QUANTIZED | {"dspark_block_size": 5})
    write_config("llama", LLAMA)


@pytest.fixture(scope="module")
def parse():
    parser = build_parser()

    def parse(line):
        arguments = parser.parse_args(normalize_arguments(shlex.split(line)))
        return apply_compat_flags(build_engine_config(arguments), arguments)

    return parse


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_every_command_takes_vllms_recipes(parse, recipe):
    configs = [parse(f"{command} v4 {recipe}") for command in COMMANDS]
    assert len({config.world_size for config in configs}) == 1
    drafts = {config.speculation and config.speculation.num_speculative_tokens for config in configs}
    assert drafts == {5 if "dspark" in recipe else None}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_refuses_the_same(parse, command):
    with pytest.raises(ConfigError, match="--kv-cache-dtype fp8 is not supported"):
        parse(f"{command} llama --kv-cache-dtype fp8")


def test_a_flag_of_several_values_cannot_hide_the_model(parse):
    with pytest.raises(ConfigError, match="put MODEL first"):
        parse("plan --served-model-name a v4")


def test_llm_takes_every_name_in_the_tables():
    keywords = dict.fromkeys(compat.IGNORED_OPTIONS, True)
    keywords |= {
        name: values[-1]
        for name, (values, _) in compat.RESTRICTED_OPTIONS.items()
        if values and isinstance(values, list)
    }
    keywords |= {"tokenizer": Path("v4"), "cpu_offload_gb": 0.0, "hf_token": True, "compilation_config": {"mode": 3}}
    assert llm._build_engine_config("./v4", keywords) == EngineConfig("./v4")
    assert llm._build_engine_config("v4", dict.fromkeys(compat.OPTION_NAMES)) == EngineConfig("v4")


def test_llm_takes_the_defaults_in_vllms_signature():
    """Wrappers pass every keyword on, whether or not their caller set it."""
    keywords = dict.fromkeys(["pooler_config", "override_pooler_config", "profiler_config", "logits_processors"])
    assert llm._build_engine_config("v4", keywords | {"disable_async_output_proc": False}) == EngineConfig("v4")


def test_llm_translates_as_serve_does():
    keywords = {"data_parallel_size": 2, "enable_expert_parallel": True, "spec_method": "dspark", "spec_tokens": 7}
    config = llm._build_engine_config("v4", keywords)
    assert config.tensor_parallel_size == 2
    assert config.speculative_config == {"method": "dspark", "num_speculative_tokens": 5}


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"kv_cache_dtype": "fp8"}, "^kv_cache_dtype fp8 is not supported"),
        ({"quantization": "awq"}, "^quantization awq is not supported"),
        ({"pipeline_parallel_size": 2}, "^pipeline_parallel_size 2"),
        ({"attention_config": {"indexer_kv_dtype": "fp8"}}, "^attention_config.indexer_kv_dtype fp8"),
        ({"attention_config": object()}, "must be a dict"),
        ({"enable_lora": True}, "no LoRA"),
        ({"logits_processors": [print]}, "no logits processors"),
        ({"kv_transfer_config": {"kv_connector": "NixlConnector"}}, "^kv_transfer_config.kv_connector"),
        ({"tokenizer": "v4"}, "^tokenizer is not supported"),
        ({"data_parallel_size": "2"}, "whole number"),
        ({"hf_token": "hf_SECRET"}, r"^hf_token is not supported: set \$HF_TOKEN, or run `hf auth login`$"),
        ({"trust_remote_cod": True}, "did you mean trust_remote_code"),
        ({"chat_template": "absent.jinja"}, "neither a Jinja template nor a file"),
    ],
)
def test_llm_refuses_by_name(keywords, reason):
    with pytest.raises(ConfigError, match=reason):
        LLM("llama", **keywords)


def test_llm_generates_with_vllms_keywords(tmp_path):
    (tmp_path / "t.jinja").write_text("[{{ messages[0].content }}]")
    keywords = {"trust_remote_code": True, "tokenizer_mode": "auto", "swap_space": 4, "chat_template": "t.jinja"}
    keywords |= {"device": "cpu", "kv_cache_memory_bytes": "8M", "max_model_len": 64}
    with LLM(write_chat_model(tmp_path / "chat"), override_generation_config={"top_k": 7}, **keywords) as model:
        assert model.get_default_sampling_params().top_k == 7
        messages = [{"role": "user", "content": "hi"}]
        [output] = model.chat(messages, SamplingParams(max_tokens=1), False, lora_request=None)
        assert output.prompt == "[hi]"
        with pytest.raises(RequestError, match="priority"):
            model.generate("hi", priority=[1])


@pytest.mark.parametrize(
    "keys",
    [
        V41_SPECULATION,
        {"rejection_sample_method": "standard", "enable_adaptive_verification": False, "enforce_eager": True},
        {"model": "v4", "draft_tensor_parallel_size": 1, "num_speculative_tokens_per_batch_size": [[1, 8, 5]]},
        {"synthetic_acceptance_length": None},
    ],
)
def test_keys_that_leave_the_distribution_alone_are_accepted(keys):
    plain = EngineConfig("v4", speculative_config={"method": "dspark"})
    assert EngineConfig("v4", speculative_config={"method": "dspark"} | keys).speculation == plain.speculation


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("rejection_sample_method", "synthetic", "'synthetic' is not supported.*changes the output"),
        ("rejection_sample_method", "fly", "'fly' is not supported.*changes the output"),
        ("rejection_sample_method", "new", "'new' is invalid"),
        ("synthetic_acceptance_length", 3.51, "changes the output"),
        ("enable_adaptive_verification", "yes", "is invalid"),
        ("model", "another/drafter", "comes from the served checkpoint"),
        ("unheard_of", 1, ""),
    ],
)
def test_the_others_are_refused_by_name(key, value, reason):
    with pytest.raises(ConfigError, match=f"{key}.*{reason}"):
        EngineConfig("v4", speculative_config=V41_SPECULATION | {key: value})
