"""A setting that protects the server never fails open, and no error shows a key."""

import traceback
from pathlib import Path

import pytest

from rorqual.errors import ConfigError
from tests.cli.test_serve_flags import models, parse  # noqa: F401 (`models` is an autouse fixture)

SECRET = "sk-SECRET"


def parse_file(text, flags=""):
    Path("c.yaml").write_text(text, "utf-8")
    return parse(f"llama --config c.yaml {flags}")


def keys(text, flags=""):
    return parse_file(text, flags)[1].api_key


def refusal(text, flags=""):
    """The message, after checking that not even the traceback of `--log-level debug` shows the key."""
    with pytest.raises(ConfigError) as caught:
        parse_file(text, flags)
    assert SECRET not in "".join(traceback.format_exception(caught.value, limit=0))
    return str(caught.value)


EMPTY = ["", "null", "~", "Null", '""', "' '", "[]", "[~]", '[""]', "#x7", "&anchor", "|"]


@pytest.mark.parametrize("value", EMPTY)
def test_an_empty_key_in_the_file_stops_the_start_unless_another_source_has_one(monkeypatch, value):
    text = f"port: 1\napi_key: {value}\n"
    assert refusal(text).startswith("c.yaml, line 2: --api-key is empty")
    assert keys(text, "--api-key given") == ["given"]
    monkeypatch.setenv("VLLM_API_KEY", "inherited")
    assert keys(text) == ["inherited"]


@pytest.mark.parametrize("value", ["", " \n"])
@pytest.mark.parametrize(("name", "other"), [("RORQUAL_API_KEY", "VLLM_API_KEY"), ("VLLM_API_KEY", "RORQUAL_API_KEY")])
def test_so_does_an_empty_variable(monkeypatch, name, other, value):
    monkeypatch.setenv(name, value)
    assert refusal("").startswith(f"${name}: --api-key is empty")
    assert keys("api-key: written") == ["written"]
    assert keys("", "--api-key given") == ["given"]
    monkeypatch.setenv(other, "inherited")
    assert keys("") == ["inherited"]


def test_so_does_an_empty_flag():
    assert "--api-key is empty" in refusal("", "--api-key ''")
    assert keys("api-key: written", "--api-key ''") == ["written"]


@pytest.mark.parametrize(
    ("text", "flags", "reason"),
    [
        (f"api-key: [{SECRET}, null]", "", "--api-key is empty for one of its keys"),
        ("", f"--api-key {SECRET} ''", "--api-key is empty for one of its keys"),
        ("api-key: false", "", "--api-key must be text"),
        ("api-key: on", "", "--api-key must be text"),
        (f"api-key: {{a: {SECRET}}}", "", "--api-key must be text"),
        ("api-key: {{ serve_key }}", "", "--api-key must be text"),
        (f"api-key: |\n  {SECRET}\n  second", "", "--api-key holds a line break"),
        ("api-key: $SERVE_KEY", "", "--api-key is a placeholder"),
        ("api-key: ${SERVE_KEY:-x}", "", "--api-key is a placeholder"),
        ("api-key: '{{ serve_key }}'", "", "--api-key is a placeholder"),
        ("api-key: x${SERVE_KEY", "", "must be written as ${NAME}"),
        ("", "--api-key '${SERVE_KEY}'", "--api-key is a placeholder"),
        ("", "--api-key '$(SERVE_KEY)'", "--api-key is a placeholder"),
        (f"hf-overrides:\n  a: 1\n  api-key: {SECRET}", "", "line 3: api-key is inside another flag's value"),
        (f'revision: "a\napi-key: {SECRET}"', "", "line 1: this value takes in a later line's flag"),
        ("api-kye:", "", "--api-kye is not a flag"),
        ('host: ""', "", "line 1: argument --host: it is empty"),
        ("", "--host ''", "--host: it is empty"),
        ("ssl-certfile:", "", "line 1: --ssl-certfile is empty"),
        ("ssl-keyfile: ~", "", "line 1: --ssl-keyfile is empty"),
        ("", "--ssl-certfile ''", "--ssl-certfile: it is empty"),
        ("allowed-origins: site.example", "", "--allowed-origins site.example is not an origin"),
        ("allowed-origins: https://*.example", "", "is not an origin"),
        ("allowed-origins: https://site.example/app", "", "is not an origin"),
        ("allowed-origins: [null]", "", "line 1: this list has an empty or null item"),
        ("served-model-name: [a, --host, 0.0.0.0]", "", "a value of --served-model-name starts with -"),
        ("host: [127.0.0.1, other]", "", "--host takes one value"),
        ("config: other.yaml", "", "line 1: --config cannot name another file"),
        ("help: true", "", "--help is not a flag"),
        (f"api-key: {SECRET}", "--config c.yaml", "--config is given more than once"),
    ],
)
def test_a_setting_that_would_not_protect_is_refused(text, flags, reason):
    assert reason in refusal(text, flags)


@pytest.mark.parametrize("model", ["llama", "deepseek-ai/DeepSeek-V4-Flash"])
def test_the_model_does_not_become_the_only_key(model):
    """This is what `--api-key $UNSET MODEL` leaves."""
    with pytest.raises(ConfigError, match="put MODEL first"):
        parse(f"--api-key {model}")


def test_empty_settings_that_leave_the_server_closed_are_defaults():
    assert parse_file("host:\nallowed-origins: []\nrevision: ~") == parse("llama")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("api-key: abc # the team's", ["abc"]),
        ("api-key:\n  - abc #alice\n  - def #bob", ["abc", "def"]),
        ("api-key: 'abc #def'", ["abc #def"]),
        ("api-key: abc#def", ["abc#def"]),
        ("api-key: 'null'", ["null"]),
        ("api-key: pa$$word", ["pa$$word"]),
        ("api-key: a$${B}", ["a${B}"]),
        ("api-key: [-a_b.c, 1e3, 2026-13-45]", ["-a_b.c", "1e3", "2026-13-45"]),
        ("api-key: |\n  abc\n", ["abc"]),
        ("---\napi-key: abc\n---\n", ["abc"]),
        ("<<: {api-key: abc}\nport: 1", ["abc"]),
    ],
)
def test_keys_are_taken_as_written(text, expected):
    assert keys(text) == expected


def test_variables_are_filled_in_and_stay_text(monkeypatch):
    odd = "a: #b ${PORT} '\"\\1"
    for name, value in {"SERVE_KEY": odd + "\n", "PORT": "8123", "SWITCH": "False"}.items():
        monkeypatch.setenv(name, value)
    lines = [
        "# ${UNSET} is only in a comment.",
        "api-key: [${SERVE_KEY}, 'x${PORT}y${PORT}']",
        "port: ${PORT}",
        "enable-prefix-caching: ${SWITCH}",
        'hf-overrides: {a: ${PORT}, b: "${PORT}", c: [${SWITCH}]}',
    ]
    config, options = parse_file("\n".join(lines))
    assert options.api_key == [odd, "x8123y8123"]
    assert options.port == 8123
    assert config.enable_prefix_caching is False
    assert config.hf_overrides == {"a": 8123, "b": "8123", "c": [False]}


@pytest.mark.parametrize("text", ["api-key: ${SERVE_KEY}", "api-key: a${SERVE_KEY}", 'host: "${SERVE_KEY}"'])
def test_an_unset_or_empty_variable_is_named(monkeypatch, text):
    monkeypatch.delenv("SERVE_KEY", raising=False)
    assert refusal(text) == "c.yaml, line 1: the environment variable SERVE_KEY is not set"
    monkeypatch.setenv("SERVE_KEY", "")
    assert refusal(text) == "c.yaml, line 1: the environment variable SERVE_KEY is empty"


@pytest.mark.parametrize(
    "line",
    [
        'api-key: "KEY',
        "api-key: 'KEY",
        "api-key: [KEY",
        'api-key: "KEY\\q"',
        "api-key: KEY: x",
        "api-key:KEY",
        "api-key=KEY",
        "api-key KEY: x",
        "api-key.KEY: x",
        "api-key: *KEY",
        "api-key: !KEY x",
        "api-key: @KEY",
        "api-key: KEY\x07",
        "\tapi-key: KEY",
        "apikey: KEY",
        "api-keys: [KEY]",
        "KEY:",
        "port: KEY",
        "port: ${SERVE_KEY}",
        "client-timeout: KEY",
        "max-body-bytes: KEY",
        "max-model-len: KEY",
        "dtype: ${SERVE_KEY}",
        "hf-overrides: KEY",
        "hf-overrides: {a: !!int KEY}",
        "enforce-eager: KEY",
    ],
)
def test_an_error_gives_the_line_and_not_the_key(monkeypatch, line):
    monkeypatch.setenv("SERVE_KEY", SECRET)
    text = f'# Settings\nrevision: "a"\n{line.replace("KEY", SECRET).replace("SERVE_" + SECRET, "SERVE_KEY")}\n'
    assert refusal(text).startswith("c.yaml, line 3: ")
    assert refusal(text + 'host: "127.0.0.1"\n').startswith("c.yaml, line 3: ")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"api-key: {SECRET}\napi-key: b", "line 2: api-key is repeated: line 1"),
        (f"api-key: {SECRET}\nport: 1\napi_key:", "line 3: api_key is repeated: line 1"),
        ("tp: 2\ntensor-parallel-size: 4", "tensor-parallel-size is repeated"),
        ("enforce-eager: true\nno-enforce-eager: true", "no-enforce-eager is repeated"),
        ("hf-overrides:\n  a: {b: 1, b: 2}", "line 2: b is repeated"),
        ("hf-overrides: {a: 1}\nhf-overrides.b: 2", "hf-overrides.b is repeated"),
        ("hf-overrides.a.b: 1\nhf_overrides.a: 2", "hf_overrides.a is repeated"),
        ("<<: {port: 1}\nport: 2", "port is repeated"),
        ("hf-overrides: {<<: [{a: 1}, {a: 2}]}", "a is repeated"),
        ("port: 1\n---\nport: 2", "line 3: port is repeated"),
    ],
)
def test_a_repeated_setting_is_refused_by_name(text, reason):
    assert reason in refusal(text)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("```yaml\nport: 1\n```", "Markdown fence"),
        ("hf-overrides:\n\ta: 1", "tab"),
        ("port: 1\nhost:\u00a0localhost\nseed: 1", "non-breaking space"),
        (f"api-key: \u201c{SECRET}\u201d", "curly quotes"),
    ],
)
def test_the_cause_is_named_for_text_that_was_pasted(text, reason):
    assert reason in refusal(text)


def test_json_can_be_set_key_by_key():
    config, _ = parse_file("hf-overrides.a: 1\nhf-overrides.b.c: no\nhf-overrides.b.d: [1, x]")
    assert config.hf_overrides == {"a": 1, "b": {"c": False, "d": [1, "x"]}}


def test_null_is_a_value_of_a_json_key():
    config, _ = parse_file("hf-overrides.a: null\nhf-overrides.b: ~\nhf-overrides.c:")
    assert config.hf_overrides == {"a": None, "b": None}


def test_a_number_may_have_an_exponent_as_in_json():
    config, _ = parse_file("hf-overrides: {a: 1e-6, b: 1.5E6, c: '1e3'}")
    assert config.hf_overrides == {"a": 1e-6, "b": 1.5e6, "c": "1e3"}


def test_vllms_switches_are_accepted_at_the_same_values_as_on_the_command_line():
    assert parse_file("enable-lora: false\nhf-token: true") == parse("llama")
    assert refusal("enable-lora: true").startswith("c.yaml, line 1: unrecognized arguments: --enable-lora")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("allowed-origins", "site.example"),
        ("kv-cache-dtype", "nvfp4"),
        ("speculative-config.method", "eagle"),
        ("dtype", "int3"),
    ],
)
def test_a_refused_value_has_a_line_only_if_it_came_from_the_file(name, value):
    text = f"port: 1\n{name}: {value}"
    assert refusal(text).startswith("c.yaml, line 2: ")
    assert "c.yaml" not in refusal(text, f"--{name} {value}")


def test_aliases_cannot_grow_without_end():
    assert "contains itself" in refusal("hf-overrides: &a {b: *a}")
    levels = [f"  k{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 10)}]" for level in range(1, 12)]
    assert "more than 100,000" in refusal("\n".join(["hf-overrides:", "  k: &a0 []", *levels]))


def test_origins_are_spelled_as_browsers_send_them():
    written = "HTTPS://Site.Example:443/ http://bücher.example:81 http://[0:0::1]:80 safari-web-extension://A1 null"
    assert parse(f"--allowed-origins {written}")[1].allowed_origins == [
        "https://site.example",
        "http://xn--bcher-kva.example:81",
        "http://[::1]",
        "safari-web-extension://A1",
        "null",
    ]
