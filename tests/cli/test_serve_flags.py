"""Tests that launch commands written for vLLM work with `rorqual serve`, or are refused by name."""

import pytest

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.server.options import ServerOptions
from tests.support.cli import parse_serve_flags

pytestmark = pytest.mark.usefixtures("serve_environment")

PARSER_FLAGS = "--tokenizer-mode {0} --tool-call-parser {0} --enable-auto-tool-choice --reasoning-parser {0}"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            f"--trust-remote-code --kv-cache-dtype fp8 --block-size 256 {PARSER_FLAGS.format('deepseek_v4')} -pp 1 -O3 "
            """--compilation-config '{"cudagraph_mode":"FULL_AND_PIECEWISE", "custom_ops":["all"]}' """
            "--attention_config.use_fp4_indexer_cache=True --no-disable-hybrid-kv-cache-manager",
            {"block_size": 256},
        ),
        (
            f"{PARSER_FLAGS.format('deepseek_v41')} -tp 8 --language-model-only --mm-encoder-tp-mode data "
            "--tokenizer v4 "
            """--engram-config '{"cpu_offload":true}' --quantization deepseek_v4_fp8 --moe-backend auto """
            "--structured-outputs-config.backend xgrammar --enable-prompt-tokens-details -cc.mode=3",
            {"tensor_parallel_size": 8},
        ),
        (
            "--revision a1 --tokenizer-revision a1 --tool-parser-plugin t.py --reasoning-parser-plugin r.py "
            "--exclude-tools-when-tool-choice-none --stream-interval 8 --prefix-caching-hash-algo sha256 "
            "--model-loader-extra-config.enable_multithread_load true",
            {"revision": "a1"},
        ),
        ("--data-parallel-size 4 -ep", {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
    ],
)
def test_vllms_launch_recipes_are_accepted(flags, options):
    config, _ = parse_serve_flags(f"v4 {flags}")
    assert config == EngineConfig("v4", **options)


def test_the_log_names_the_flags_that_are_not_needed(monkeypatch):
    notes = []
    monkeypatch.setattr("rorqual.compat.logger.info", lambda message, *args: notes.append(message % args))
    parse_serve_flags("llama --trust_remote_code --tool-call-parser hermes --enable-auto-tool-choice --tokenizer llama")
    assert notes == [
        "Not needed, since the chat format follows from the checkpoint: --tool-call-parser, --enable-auto-tool-choice",
        "Not needed, since no code from a checkpoint is run: --trust-remote-code",
        "Not needed, since the tokenizer is the model's own: --tokenizer",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("v4 --quantization awq", "--quantization awq is not supported"),
        ("v4 --kv-cache-dtype nvfp4", "--kv-cache-dtype nvfp4 is not supported"),
        ("llama --kv-cache-dtype fp8", "--kv-cache-dtype fp8 is not supported"),
        ("v4 -ac.backend FLASHMLA -ac.indexer_kv_dtype fp8", "--attention-config.indexer_kv_dtype fp8 is not"),
        ("v4 --tokenizer llama", "--tokenizer is not supported"),
        ("v4 --tokenizer-revision a1", "--tokenizer-revision must equal --revision"),
        ("v4 --logprobs-mode processed_logprobs", "--logprobs-mode"),
        ("v4 --structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("v4 --reasoning-config.reasoning_end_str 'Enough.</think>'", "reasoning_end_str"),
        ("v4 -pp 2", "--pipeline-parallel-size 2"),
        ("v4 -dp 2", "one server for each replica"),
        ("--api-key k deepseek-ai/DeepSeek-V4-Flash", "--api-key looks like one: put MODEL first"),
        ("--served-model-name a v4", "--served-model-name looks like one"),
        ("v4 --shutdown-timeout nan", "--shutdown-timeout"),
        ("v4 -max-model-len 8", "unrecognized arguments: -max-model-len, 1 value"),
        ("v4 --max-body-bytes 0", "--max-body-bytes"),
        ("v4 --config absent.yaml", "absent.yaml is missing"),
    ],
)
def test_a_flag_that_cannot_be_honored_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        parse_serve_flags(flags)


@pytest.mark.parametrize("origins", ["""'["http://a.example", "http://[::1]"]'""", "http://a.example http://[::1]"])
def test_origins_may_be_a_json_list_and_a_key_may_end_in_a_line_break(monkeypatch, origins):
    monkeypatch.setenv("VLLM_API_KEY", "secret\r\n")
    _, options = parse_serve_flags(f"--allowed-origins {origins}")
    assert options == ServerOptions(api_key=["secret"], allowed_origins=["http://a.example", "http://[::1]"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrides_the_config_file(tmp_path, encoding):
    lines = [
        "model: llama",
        "port: 1",
        "api_key: 0123",
        "served-model-name: [1.10, b]",
        "max_model_len: 8K",
        "enable-prefix-caching: False",
        "trust-remote-code: true",
        "hf-overrides: {a_b: 1}",
        "revision:",
    ]
    (tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    engine_fields = {"max_model_len": 8192, "enable_prefix_caching": False, "hf_overrides": {"a_b": 1}}
    server_fields = {"served_model_name": ["1.10", "b"], "allowed_origins": []}

    config, options = parse_serve_flags("--config c.yaml")
    assert config == EngineConfig("llama", **engine_fields)
    assert options == ServerOptions(port=1, api_key=["0123"], **server_fields)

    config, options = parse_serve_flags("v4 --port 2 --api-key k --config c.yaml --log-level info")
    assert config == EngineConfig("v4", **engine_fields)
    assert options == ServerOptions(port=2, api_key=["k"], **server_fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [("- a", "expected lines"), ("a: [", "not a YAML"), ("prot: 1", "--prot"), ("api-key: #x7", "api-key is empty")],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"c.yaml.*{message}"):
        parse_serve_flags("--config c.yaml")


def test_a_config_file_of_comments_sets_nothing(tmp_path):
    (tmp_path / "c.yaml").write_text("# port: 1\n")
    assert parse_serve_flags("v4 --config c.yaml") == parse_serve_flags("v4")
