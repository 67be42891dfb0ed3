"""Tests which request fields are honored, rejected and ignored."""

import logging
import random
from itertools import product

import pytest

from rorqual.server.api.base import agent_request, unknown_fields
from rorqual.server.api.base.unknown_fields import MAX_LOGGED_NAMES, IgnoredNameLog, SpellChecker

QUESTION = [{"role": "user", "content": "Hi"}]
CHAT = "chat/completions"
VALID_BODIES = {
    CHAT: {"messages": QUESTION},
    "messages": {"messages": QUESTION, "max_tokens": 50},
    "responses": {"input": QUESTION},
    "messages/count_tokens": {"messages": QUESTION},
    "completions": {"prompt": "Hi"},
    "/tokenize": {"messages": QUESTION},
    "/detokenize": {"tokens": [1]},
}
AGENT_ROUTES = [CHAT, "messages", "responses"]
SCHEMA = {"type": "object"}

# Each field has a value that turns its feature on, and one that turns it off. No route has these features.
UNSUPPORTED = {
    # OpenAI
    "previous_response_id": ("resp_1", None),
    "conversation": ({"id": "conv_1"}, None),
    "background": (True, False),
    "functions": ([{"name": "f"}], []),
    "function_call": ({"name": "f"}, "none"),
    "web_search_options": ({}, None),
    "multi_agent": ({"enabled": True}, {"enabled": False}),
    "truncation": ("auto", "disabled"),
    "suffix": ("end", ""),
    "modalities": (["text", "audio"], ["text"]),
    "audio": ({"voice": "alloy", "format": "wav"}, None),
    "best_of": (3, 1),
    "moderation": ({"model": "omni-moderation-latest"}, None),
    # Anthropic
    "container": ("container_1", None),
    "mcp_servers": ([{"type": "url", "name": "a", "url": "a"}], []),
    "compaction": ({"type": "summarize"}, None),
    "context_management": (
        {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}]},
        {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "all"}}]},
    ),
    "thread": ({"type": "continue", "previous_message_id": "msg_1"}, {"type": "create"}),
    "resumption": ({"type": "enabled", "token": "a"}, {"type": "disabled"}),
    "safeguards": ([{"type": "dangerous_tool_use"}], []),
    # vLLM
    "use_beam_search": (True, False),
    "length_penalty": (2, 1.0),
    "watermarking": (True, False),
    "spaces_between_special_tokens": (False, True),
    "truncate_prompt_tokens": (-1, None),
    "logprob_token_ids": ([1], []),
    "allowed_token_ids": ([1], []),
    "bad_words": (["a"], []),
    "add_special_tokens": (True, False),
    "documents": ([{"title": "a", "text": "b"}], []),
    "chat_template": ("{{ 1 }}", ""),
    "return_weight_versions": (True, False),
    "return_prompt_text": (True, False),
    "kv_transfer_params": ({"do_remote_decode": True}, {}),
    "vllm_xargs": ({"a": 1}, {}),
    "repetition_detection": ({"max_pattern_size": 5}, None),
    "enable_response_messages": (True, False),
    "previous_input_messages": (QUESTION, []),
    "logits_processors": (["a.B"], []),
    "structural_tag": ("{}", ""),
    "guided_whitespace_pattern": (" ", None),
    # SGLang
    "return_hidden_states": ("last", False),
    "return_routed_experts": (True, False),
    "return_cached_tokens_details": (True, False),
    "return_spec_tokens_details": (True, False),
    "return_prompt_token_ids": (True, False),
    "return_meta_info": (True, False),
    "return_input_ids_in_sglext": (True, False),
    "return_output_ids_in_sglext": (True, False),
    "return_sampling_mask": (True, False),
    "return_flat_raw_output_top_logprobs": (True, False),
    "return_flat_raw_sampling_mask": (True, False),
    "regex": ("a", ""),
    "ebnf": ('root ::= "a"', None),
    "stop_regex": (["a"], []),
    "lora_path": ("a", None),
    "session_params": ({"id": "a"}, {}),
    "separate_reasoning": (False, True),
    "stream_reasoning": (False, True),
    "custom_logit_processor": ("a", None),
    "custom_params": ({"thinking_budget": 5}, {}),
    "watermark": ({"key": 1}, {"enabled": False}),
    "input_ids": ([1], None),
    "bootstrap_host": ("prefill", None),
    "bootstrap_port": (8998, None),
    "bootstrap_room": (0, None),
    "data_parallel_rank": (1, 0),
    "routed_dp_rank": (1, 0),
    # llama.cpp
    "return_tokens": (True, False),
    "n_indent": (4, 0),
    "t_max_predict_ms": (100, -1),
    "response_fields": (["content"], []),
    "top_n_sigma": (1.5, -1),
    "xtc_probability": (0.5, 0.0),
    "typical_p": (0.9, 1.0),
    "tfs_z": (0.9, 1.0),
    "dynatemp_range": (0.5, 0.0),
    "repeat_penalty": (1.1, 1.0),
    "dry_multiplier": (0.8, 0.0),
    "mirostat": (2, 0),
    "adaptive_target": (0.5, -1),
    "n_probs": (3, 0),
    "min_keep": (5, 0),
    "post_sampling_probs": (True, False),
    "lora": ([{"id": 0, "scale": 1}], []),
    "json_schema": ({}, None),
    "grammar": ('root ::= "a"', ""),
    "reasoning_format": ("none", "deepseek"),
    "generation_prompt": ("a", ""),
    "parse_tool_calls": (False, True),
    "preserved_tokens": (["<think>"], []),
    "reasoning_budget_start_tag": ("[THINK]", "<think>"),
    "reasoning_budget_end_tag": ("[/THINK]", "</think>"),
    "reasoning_budget_end_tags": (["[/THINK]"], ["</think>"]),
    "reasoning_budget_message": ("Time is up.", ""),
    "samplers": (["top_k", "temperature"], []),
    # OpenRouter
    "top_a": (0.5, 0),
}

# Only some routes have these features. Each field has a value that turns it on, and the routes that lack it.
PARTLY_SUPPORTED = {
    "n": (2, ["messages", "responses"]),
    "n_cmpl": (2, ["messages", "responses"]),
    "echo": (True, ["messages", "responses"]),
    "logprobs": (True, ["messages", "responses"]),
    "top_logprobs": (2, ["messages"]),
    "prompt_logprobs": (0, ["messages", "responses"]),
    "return_token_ids": (True, ["messages", "responses"]),
    "return_tokens_as_token_ids": (True, ["messages", "responses"]),
    "include_reasoning": (False, ["messages", "responses"]),
    "include_stop_str_in_output": (True, ["messages"]),
    "no_stop_trim": (True, ["messages"]),
    "parallel_tool_calls": (False, ["messages"]),
    "add_generation_prompt": (False, ["messages", "responses"]),
    "continue_final_message": (True, ["messages", "responses"]),
    "guided_regex": ("a", ["messages", "responses"]),
    "response_format": ({"type": "json_object"}, ["messages", "responses"]),
    "text": ({"format": {"type": "json_object"}}, [CHAT, "messages"]),
    "output_config": ({"format": {"type": "json_schema", "schema": SCHEMA}}, [CHAT, "responses"]),
    "output_format": ({"type": "json_schema", "schema": SCHEMA}, [CHAT, "responses"]),
    "system": ("Be brief.", [CHAT, "responses"]),
    "instructions": ("Be brief.", [CHAT, "messages"]),
    "input": ("Hi", [CHAT, "messages"]),
    "messages": (QUESTION, ["responses"]),
    "prompt": ({"id": "pmpt_1"}, ["responses"]),
}

# These fields cannot change the output, or only tune a feature that another field turns on.
IGNORED = {
    "OpenAI": """access_programs background_options image max_tool_calls prediction prompt_cache_key
        prompt_cache_options prompt_cache_retention safety_identifier service_tier storage_routing store user
        verbosity""",
    "Anthropic": """betas billing_policy cache_control diagnostics fallback_credit_token fallbacks inference_geo
        server_timeout_minutes speed user_profile_id workspace_id""",
    "vLLM": """ec_transfer_params media_io_kwargs mm_payload mm_processor_kwargs priority request_id return_mm_kwargs
        return_token_offsets routed_experts_prompt_start session_id stream_interval truncation_side""",
    "SGLang": """disagg_prefill_dp_rank doc_split_options images_config max_dynamic_patch min_dynamic_patch rid
        return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs_b64 routed_experts_start_len
        sampling_logprobs_mode use_audio_in_video video_config""",
    "llama.cpp": """adaptive_decay backend_sampling cache_prompt chat_format chat_parser dry_allowed_length dry_base
        dry_penalty_last_n dry_sequence_breakers dynatemp_exponent grammar_lazy grammar_triggers id_slot mirostat_eta
        mirostat_tau n_cache_reuse n_discard n_keep reasoning_control repeat_last_n return_progress sse_ping_interval
        timings_per_token verbose xtc_threshold""",
    "agents and gateways": """anthropic_beta anthropic_version client_metadata drop_params dsh_plugin_packages
        extra_body extra_headers litellm_metadata max_retries promptCacheKey provider reasoningSummary timeout usage
        user_id""",
}


@pytest.fixture
def server(scripted_v4):
    return scripted_v4


@pytest.fixture
def fresh_log(monkeypatch):
    """Makes the server forget which names it has logged."""
    monkeypatch.setattr(agent_request, "ignored_field_log", IgnoredNameLog("Ignoring %s"))


def post(server, route, **fields):
    body = VALID_BODIES[route] | fields
    return server.http.post(route, json=body) if route.startswith("/") else server.post(route, **body)


def get_engine_inputs(server, route, **fields):
    """Sends a request that must be accepted, and returns all that decides its output, apart from the seed."""
    response = post(server, route, seed=1, **fields)
    assert response.status_code == 200, response.text
    request = server.last_request
    return server.last_prompt, request.sampling_params, request.constraints


def assert_is_rejected(server, route, field, value):
    response = post(server, route, **{field: value})
    assert response.status_code == 400, (field, value)
    error = response.json()["error"]
    assert field in error["message"]
    if not route.startswith("messages"):
        assert error["param"] == field


def get_log_messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == unknown_fields.logger.name]


@pytest.mark.parametrize("route", AGENT_ROUTES)
def test_field_that_would_change_the_output_is_rejected_by_name(server, route):
    for field, (on_value, _) in UNSUPPORTED.items():
        assert_is_rejected(server, route, field, on_value)
    for field, (on_value, routes) in PARTLY_SUPPORTED.items():
        if route in routes:
            assert_is_rejected(server, route, field, on_value)


@pytest.mark.parametrize("route", AGENT_ROUTES)
def test_values_that_turn_features_off_are_accepted(server, route):
    off_values = {field: off_value for field, (_, off_value) in UNSUPPORTED.items()}
    off_values |= {"n": 1, "echo": False, "logprobs": False, "no_stop_trim": False, "n_predict": -1}
    off_values["response_format"] = {"type": "text"}
    assert get_engine_inputs(server, route, **off_values) == get_engine_inputs(server, route)


@pytest.mark.parametrize("route", AGENT_ROUTES)
@pytest.mark.parametrize("source", IGNORED)
def test_harmless_fields_are_ignored(server, route, source):
    fields = dict.fromkeys(IGNORED[source].split(), 7)
    assert get_engine_inputs(server, route, **fields) == get_engine_inputs(server, route)


@pytest.mark.parametrize("route", AGENT_ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        {"user_id": "u1", "dsh_plugin_packages": {"version": 1, "packages": []}},
        {"output_config": {"task_budget": {"type": "tokens", "total": 50000}}},
        {"text": {"verbosity": "low"}},
        {"text": {"verbosity": "chatty", "tone": "dry"}},
        {"thinking": {"type": "adaptive", "display": "titles", "block_binding": {}}},
        {"thinking": {"type": "between_tools"}},
        {"reasoning": {"summary": "none", "generate_summary": "auto", "context": "auto", "mode": "pro"}},
        {"reasoning": {"include": True, "sumary": "auto"}, "text": {"verbosty": "low"}},
        {"context_management": {"edits": None}, "resumption": {"type": "enabled", "token": None}},
        {"stream_options": {"include_obfuscation": False}, "meta_data": {}},
        {"metadata": {"turn": 3, "tags": ["a"]}},
    ],
    ids=str,
)
def test_hints_and_unknown_settings_are_ignored(server, route, fields):
    assert get_engine_inputs(server, route, **fields) == get_engine_inputs(server, route)


def test_every_field_of_the_official_clients_is_accounted_for():
    from anthropic.types.beta.message_create_params import MessageCreateParamsBase
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

    from rorqual.server.api.anthropic.request import AnthropicMessagesRequest
    from rorqual.server.api.openai.request import ChatCompletionRequest
    from rorqual.server.api.responses.request import ResponsesRequest

    reviewed = {*UNSUPPORTED, *" ".join(IGNORED.values()).split(), "metadata", "prompt", "stream_options"}
    for client_type, request_class in [
        (CompletionCreateParamsBase, ChatCompletionRequest),
        (MessageCreateParamsBase, AnthropicMessagesRequest),
        (ResponseCreateParamsBase, ResponsesRequest),
    ]:
        assert client_type.__annotations__.keys() - request_class.model_fields.keys() - reviewed == set()


def test_penalty_window_is_rejected_only_beside_a_penalty(server):
    assert post(server, CHAT, repeat_last_n=64, presence_penalty=0).status_code == 200
    assert post(server, CHAT, repeat_last_n=64, presence_penalty=1).json()["error"]["param"] == "repeat_last_n"


@pytest.mark.parametrize("route", AGENT_ROUTES)
def test_unknown_keys_are_rejected_where_every_key_matters(server, route):
    assert_is_rejected(server, route, "structured_outputs", {"regex": "a", "novel": 1})
    assert_is_rejected(server, route, "chat_template_kwargs", {"novel": 1})


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {"schema": SCHEMA, "novel": 1}}),
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {"schema": SCHEMA}, "novel": 1}),
        ("messages", "output_config", {"format": {"type": "json_schema", "schema": SCHEMA, "novel": 1}}),
        ("responses", "text", {"format": {"type": "json_schema", "schema": SCHEMA, "novel": 1}}),
    ],
)
def test_unknown_key_of_a_format_is_rejected(server, route, field, value):
    assert_is_rejected(server, route, field, value)


@pytest.mark.parametrize("route", ["completions", "/tokenize", "/detokenize"])
@pytest.mark.parametrize("field", ["user_id", "client_metadata", "cache_control"])
def test_routes_for_scripts_reject_unknown_fields(server, route, field):
    assert_is_rejected(server, route, field, "u1")


def test_tokenize_rejects_an_unknown_key_of_a_setting(server):
    assert_is_rejected(server, "/tokenize", "thinking", {"type": "enabled", "novel": 1})


def test_count_tokens_treats_fields_as_messages_does(server):
    route = "messages/count_tokens"
    assert post(server, route, user_id="u1", max_tokens=5, min_tokens=1).json() == post(server, route).json()
    assert_is_rejected(server, route, "container", "container_1")


@pytest.mark.parametrize("route", AGENT_ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"enable": False}},
        {"reasoning": {"enabled": False, "effort": "high"}},
        {"reasoning_effort": "none"},
        {"reasoning_effort": {"effort": "none", "summary": "auto"}},
        {"thinking": {"type": "disabled"}},
        {"thinking": {"type": "enabled"}, "enable_thinking": False},
        {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False, "chat_template_kwargs": {"thinking": None}},
        {"reasoning_effort": "none", "chat_template_kwargs": {"reasoning_effort": None}},
        {"reasoning_effort": "high", "reasoning": {"effort": "none"}},
    ],
    ids=str,
)
def test_every_spelling_turns_thinking_off(server, route, fields):
    prompt, _, _ = get_engine_inputs(server, route, **fields)
    assert prompt.endswith("<｜Assistant｜></think>")


@pytest.mark.parametrize("route", AGENT_ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "max"},
        {"reasoning": {"effort": "ultra"}},
        {"reasoning": {"effort": 100, "enabled": True}},
        {"output_config": {"effort": "max"}},
        {"thinking": {"type": "adaptive", "effort": "max"}},
    ],
    ids=str,
)
def test_every_spelling_sets_the_effort(scripted_v41, route, fields):
    prompt, _, _ = get_engine_inputs(scripted_v41, route, **fields)
    assert "Reasoning Effort: 100 " in prompt


@pytest.mark.parametrize("route", AGENT_ROUTES)
@pytest.mark.parametrize(
    ("other_spelling", "own_spelling"),
    [
        ({"reasoning_budget_tokens": 7}, {"thinking_token_budget": 7}),
        ({"thinking_budget_tokens": 7}, {"thinking_token_budget": 7}),
        ({"thinking": {"type": "enabled", "budgetTokens": 7}}, {"thinking_token_budget": 7}),
        ({"reasoning": {"max_tokens": 7}}, {"thinking_token_budget": 7}),
        ({"n_predict": 7, "max_tokens": None}, {"max_tokens": 7}),
        ({"n_predict": 7, "max_tokens": 7}, {"max_output_tokens": 7, "max_tokens": None}),
    ],
    ids=str,
)
def test_other_spelling_reaches_the_engine(server, route, other_spelling, own_spelling):
    engine_inputs = get_engine_inputs(server, route, **other_spelling)
    assert engine_inputs == get_engine_inputs(server, route, **own_spelling)
    assert engine_inputs != get_engine_inputs(server, route)


@pytest.mark.parametrize("route", AGENT_ROUTES)
@pytest.mark.parametrize("field", ["stop", "stop_sequences"])
def test_stop_strings_have_both_names(server, route, field):
    server.set_replies("</think>kept STOP lost")
    answer = post(server, route, **{field: ["STOP"]}).text
    assert "kept" in answer
    assert "lost" not in answer


def test_chat_honors_the_names_of_sglang_and_openrouter(server):
    server.set_replies("Hm.</think>a STOP b")
    response = post(server, CHAT, stop="STOP", no_stop_trim=True, reasoning={"exclude": True})
    message = response.json()["choices"][0]["message"]
    assert message["content"] == "a STOP"
    assert not message.get("reasoning")

    assert get_engine_inputs(server, CHAT, task="title")[0].endswith("Hi<｜title｜>")

    post(server, CHAT, cache_salt="tenant")
    salted_request = server.last_request
    post(server, CHAT, extra_key="tenant")
    assert server.last_request.cache_salt == salted_request.cache_salt


def test_all_turns_keeps_old_reasoning(server):
    reasoning = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Old."}]}
    history = [*QUESTION, reasoning, {"role": "assistant", "content": "Hello"}, *QUESTION]
    assert "Old." not in get_engine_inputs(server, "responses", input=history)[0]
    assert "Old." in get_engine_inputs(server, "responses", input=history, reasoning={"context": "all_turns"})[0]


def test_two_names_with_different_values_are_rejected(server):
    error = post(server, CHAT, max_tokens=5, n_predict=6).json()["error"]
    assert error["param"] == "n_predict"
    assert "'max_tokens'" in error["message"]


def test_error_names_the_spelling_that_was_sent(server):
    assert_is_rejected(server, "responses", "reasoning_budget_tokens", -5)


def test_response_echoes_an_unknown_value_as_its_default(server):
    settings = {"text": {"verbosity": "chatty", "tone": "dry"}, "reasoning": {"summary": "none", "effort": "low"}}
    response = post(server, "responses", **settings).json()
    assert response["text"] == {"format": {"type": "text"}, "verbosity": "medium"}
    assert response["reasoning"] == {"effort": "low", "summary": None}


@pytest.mark.parametrize("route", AGENT_ROUTES)
@pytest.mark.parametrize(
    ("field", "value", "intended_name"),
    [
        ("temprature", 0, "temperature"),
        ("tempreature", 0, "temperature"),
        ("toolChoice", "none", "tool_choice"),
        ("straem", True, "stream"),
        ("enable_thinkng", False, "enable_thinking"),
        ("reasoning", {"efort": "none"}, "reasoning.effort"),
        ("thinking", {"type": "enabled", "budget_token": 5}, "thinking.budget_tokens"),
    ],
)
def test_misspelling_is_rejected_with_the_intended_name(server, route, field, value, intended_name):
    assert_is_rejected(server, route, field, value)
    assert f"did you mean '{intended_name}'?" in post(server, route, **{field: value}).json()["error"]["message"]


def test_misspelling_is_rejected_only_where_the_name_is_honored(server):
    assert_is_rejected(server, CHAT, "stream_option", {"include_usage": True})
    assert post(server, "responses", stream_option={}).status_code == 200


@pytest.mark.parametrize("field", ["temperature_id", "top_q", "tool", "effort"])
def test_name_that_is_far_from_every_long_name_is_ignored(server, field):
    assert post(server, CHAT, **{field: 1}).status_code == 200


def measure_edit_distance(left, right):
    distances = {(i, j): i + j for i, j in product(range(len(left) + 1), range(len(right) + 1))}
    for (i, left_char), (j, right_char) in product(enumerate(left), enumerate(right)):
        replaced = distances[i, j] + (left_char != right_char)
        distances[i + 1, j + 1] = min(replaced, distances[i, j + 1] + 1, distances[i + 1, j] + 1)
    return distances[len(left), len(right)]


def test_spell_checker_agrees_with_the_edit_distance():
    rng = random.Random(0)
    for _ in range(2000):
        known_name = "".join(rng.choices("abcdef", k=rng.randint(6, 9)))
        chars = list(known_name)
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(chars))
            chars[start : start + rng.randint(0, 1)] = rng.choices("abxyz", k=rng.randint(0, 1))
        name = "".join(chars)
        expected = known_name if measure_edit_distance(name, known_name) <= 2 else None
        assert SpellChecker([known_name]).find_intended_name(name) == expected, (name, known_name)


@pytest.mark.usefixtures("fresh_log")
def test_each_unknown_name_is_logged_once_and_without_its_value(server, caplog):
    caplog.set_level(logging.WARNING)
    for route in AGENT_ROUTES:
        post(server, route, novel="secret", user="u1", thinking={"style": "secret"})
    assert get_log_messages(caplog) == [
        "Ignoring novel",
        "Ignoring thinking.style",
    ]


@pytest.mark.usefixtures("fresh_log")
def test_logged_names_are_escaped_and_bounded(server, caplog):
    caplog.set_level(logging.WARNING)
    fields = {f"\x1b[31m\n{'x' * 500}{i}": 1 for i in range(2 * MAX_LOGGED_NAMES)}
    assert post(server, CHAT, **fields).status_code == 200

    messages = get_log_messages(caplog)
    assert len(messages) == MAX_LOGGED_NAMES + 1
    assert "no more will be logged" in messages[-1]
    assert all(message.isprintable() for message in messages)
    assert max(map(len, messages)) < 150
