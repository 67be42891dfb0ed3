"""Tests `rorqual serve --config`, above all that a security setting never fails open and no error shows a key."""

import re
import traceback
from pathlib import Path

import pytest

from rorqual.errors import ConfigError
from tests.support.cli import parse_serve_flags

pytestmark = pytest.mark.usefixtures("serve_environment")

SECRET = "sk-SECRET"
EMPTY_VALUES = ["", "null", "~", "Null", '""', "' '", "[]", "[~]", '[""]', "#x7", "&anchor", "|"]


def parse_config(text, flags=""):
    """Saves `text` as the config file, and returns the `EngineConfig` and the `ServerOptions`."""
    Path("c.yaml").write_text(text, "utf-8")
    return parse_serve_flags(f"llama --config c.yaml {flags}")


def get_api_keys(text, flags=""):
    _, options = parse_config(text, flags)
    return options.api_key


def get_error(text, flags=""):
    """Returns the error's message, after checking that not even the traceback of `--log-level debug` shows the key."""
    with pytest.raises(ConfigError) as caught:
        parse_config(text, flags)
    assert SECRET not in "".join(traceback.format_exception(caught.value, limit=0))
    return str(caught.value)


@pytest.mark.parametrize("value", EMPTY_VALUES)
def test_an_empty_key_in_the_file_is_refused_unless_another_source_has_one(monkeypatch, value):
    text = f"port: 1\napi_key: {value}\n"
    assert get_error(text).startswith("c.yaml, line 2: --api-key is empty")
    assert get_api_keys(text, "--api-key given") == ["given"]
    monkeypatch.setenv("VLLM_API_KEY", "inherited")
    assert get_api_keys(text) == ["inherited"]


@pytest.mark.parametrize("value", ["", " \n"])
@pytest.mark.parametrize(("name", "other"), [("RORQUAL_API_KEY", "VLLM_API_KEY"), ("VLLM_API_KEY", "RORQUAL_API_KEY")])
def test_an_empty_key_variable_is_refused_unless_another_source_has_one(monkeypatch, name, other, value):
    monkeypatch.setenv(name, value)
    assert get_error("").startswith(f"${name}: --api-key is empty")
    assert get_api_keys("api-key: written") == ["written"]
    assert get_api_keys("", "--api-key given") == ["given"]
    monkeypatch.setenv(other, "inherited")
    assert get_api_keys("") == ["inherited"]


def test_an_empty_key_flag_is_refused_unless_another_source_has_one():
    assert "--api-key is empty" in get_error("", "--api-key ''")
    assert get_api_keys("api-key: written", "--api-key ''") == ["written"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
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
def test_a_setting_that_could_leave_the_server_exposed_is_refused(text, flags, message):
    assert message in get_error(text, flags)


@pytest.mark.parametrize("model", ["llama", "deepseek-ai/DeepSeek-V4-Flash"])
def test_the_model_does_not_become_the_only_key(model):
    """A shell turns `--api-key $UNSET MODEL` into this command line."""
    with pytest.raises(ConfigError, match="put MODEL first"):
        parse_serve_flags(f"--api-key {model}")


def test_empty_settings_with_safe_defaults_are_accepted():
    assert parse_config("host:\nallowed-origins: []\nrevision: ~") == parse_serve_flags("llama")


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
    assert get_api_keys(text) == expected


def test_variables_are_substituted_but_never_parsed_as_yaml(monkeypatch):
    yaml_like_key = "a: #b ${PORT} '\"\\1"
    for name, value in {"SERVE_KEY": yaml_like_key + "\n", "PORT": "8123", "SWITCH": "False"}.items():
        monkeypatch.setenv(name, value)
    lines = [
        "# ${UNSET} is only in a comment.",
        "api-key: [${SERVE_KEY}, 'x${PORT}y${PORT}']",
        "port: ${PORT}",
        "enable-prefix-caching: ${SWITCH}",
        'hf-overrides: {a: ${PORT}, b: "${PORT}", c: [${SWITCH}]}',
    ]
    config, options = parse_config("\n".join(lines))
    assert options.api_key == [yaml_like_key, "x8123y8123"]
    assert options.port == 8123
    assert config.enable_prefix_caching is False
    assert config.hf_overrides == {"a": 8123, "b": "8123", "c": [False]}


@pytest.mark.parametrize("text", ["api-key: ${SERVE_KEY}", "api-key: a${SERVE_KEY}", 'host: "${SERVE_KEY}"'])
def test_an_unset_or_empty_variable_is_named(monkeypatch, text):
    monkeypatch.delenv("SERVE_KEY", raising=False)
    assert get_error(text) == "c.yaml, line 1: the environment variable SERVE_KEY is not set"
    monkeypatch.setenv("SERVE_KEY", "")
    assert get_error(text) == "c.yaml, line 1: the environment variable SERVE_KEY is empty"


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
    faulty_line = re.sub(r"\bKEY\b", SECRET, line)
    text = f'# Settings\nrevision: "a"\n{faulty_line}\n'
    assert get_error(text).startswith("c.yaml, line 3: ")
    # A later quoted value must not move the blame for an unclosed quote.
    assert get_error(text + 'host: "127.0.0.1"\n').startswith("c.yaml, line 3: ")


@pytest.mark.parametrize(
    ("text", "message"),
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
def test_a_repeated_setting_is_refused_by_name(text, message):
    assert message in get_error(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```yaml\nport: 1\n```", "Markdown fence"),
        ("hf-overrides:\n\ta: 1", "tab"),
        ("port: 1\nhost:\u00a0localhost\nseed: 1", "non-breaking space"),
        (f"api-key: \u201c{SECRET}\u201d", "curly quotes"),
    ],
)
def test_a_fault_that_comes_from_pasting_text_is_named(text, message):
    assert message in get_error(text)


def test_json_can_be_set_key_by_key():
    config, _ = parse_config("hf-overrides.a: 1\nhf-overrides.b.c: no\nhf-overrides.b.d: [1, x]")
    assert config.hf_overrides == {"a": 1, "b": {"c": False, "d": [1, "x"]}}


def test_a_json_key_can_be_set_to_null():
    config, _ = parse_config("hf-overrides.a: null\nhf-overrides.b: ~\nhf-overrides.c:")
    assert config.hf_overrides == {"a": None, "b": None}


def test_a_number_may_have_an_exponent_as_in_json():
    config, _ = parse_config("hf-overrides: {a: 1e-6, b: 1.5E6, c: '1e3'}")
    assert config.hf_overrides == {"a": 1e-6, "b": 1.5e6, "c": "1e3"}


def test_vllms_switches_are_accepted_at_the_same_values_as_on_the_command_line():
    assert parse_config("enable-lora: false\nhf-token: true") == parse_serve_flags("llama")
    assert get_error("enable-lora: true").startswith("c.yaml, line 1: unrecognized arguments: --enable-lora")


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
    assert get_error(text).startswith("c.yaml, line 2: ")
    assert "c.yaml" not in get_error(text, f"--{name} {value}")


def test_an_alias_that_contains_itself_is_refused():
    assert "contains itself" in get_error("hf-overrides: &a {b: *a}")


def test_aliases_that_multiply_into_a_huge_value_are_refused():
    lines = ["hf-overrides:", "  k: &a0 []"]
    for level in range(1, 12):
        aliases = ", ".join([f"*a{level - 1}"] * 10)
        lines.append(f"  k{level}: &a{level} [{aliases}]")
    assert "more than 100,000" in get_error("\n".join(lines))


def test_origins_are_spelled_as_browsers_send_them():
    written = "HTTPS://Site.Example:443/ http://bücher.example:81 http://[0:0::1]:80 safari-web-extension://A1 null"
    _, options = parse_serve_flags(f"--allowed-origins {written}")
    assert options.allowed_origins == [
        "https://site.example",
        "http://xn--bcher-kva.example:81",
        "http://[::1]",
        "safari-web-extension://A1",
        "null",
    ]
