"""Writes tiny tokenizers of the kinds that models use, and the tool call markup that a model would generate.

Every tokenizer splits characters outside ASCII into bytes. The files are written directly as JSON, in the format that
checkpoints have, so they are the same under every version of `tokenizers`.
"""

import json
from typing import NamedTuple

from rorqual.checkpoint.tokenizer_backend import BYTE_OF_CHARACTER

VOCAB_SIZE = 320  # As in real models, this is more than the number of tokens that `write_tokenizer` defines.
BOS = 0
EOS = 1
TURN = 2  # The id of `<|turn|>`, which starts a message.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n<think>{% endif %}"
)

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_SENTENCEPIECE_STAGES = {
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    "decoder": {
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ],
    },
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    },
}


def write_tokenizer(folder, kind="byte_level", **config_overrides):
    """Writes a "byte_level" or "sentencepiece" tokenizer with a chat template, and returns its folder."""
    space = "Ġ" if kind == "byte_level" else "▁"
    merges = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o"), (space, "w"), ("E", "N"), ("EN", "D"), ("END", "!")]
    if kind == "byte_level":
        alphabet = sorted(BYTE_OF_CHARACTER)
        merges.append(("Ń", "æ"))  # This token holds the last byte of 中 and the first byte of 文.
        stages = {"pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL}
    else:
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁helowEND!")
        stages = _SENTENCEPIECE_STAGES

    _write_bpe(
        folder,
        special_tokens=["<s>", "</s>", "<|turn|>"],
        alphabet=alphabet,
        merges=merges,
        control_tokens=["<think>"],
        stages=stages,
        byte_fallback=kind != "byte_level",
    )
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE} | config_overrides
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_deepseek_tokenizer(folder, version="v4"):
    """Writes a tokenizer of `VOCAB_SIZE` tokens that has DeepSeek's added tokens, flagged as DeepSeek flags them."""
    bos_token = "<｜begin▁of▁sentence｜>"
    eos_token = "<｜end▁of▁sentence｜>"
    special_tokens = [bos_token, eos_token, "<｜▁pad▁｜>"]
    control_tokens = [
        "<｜User｜>",
        "<｜Assistant｜>",
        "<think>",
        "</think>",
        "｜DSML｜",
        "<｜latest_reminder｜>",
        "<｜action｜>",
        "<｜title｜>",
        "<｜System｜>" if version == "v4.1" else "<｜search｜>",
    ]
    alphabet = sorted(BYTE_OF_CHARACTER)

    # The first merges straddle the edges of tags, as real tokens do. The others only fill the vocabulary.
    merges = [("Ċ", "Ċ"), ("<", "/"), (">", "Ċ"), ('"', ">"), (".", "</"), ("=", '"'), ("ĊĊ", "<")]
    merges += [(left, right) for left in "Ġtaeion" for right in "tnrsaeh"]
    num_merges = VOCAB_SIZE - len(special_tokens + control_tokens + alphabet)

    _write_bpe(
        folder,
        special_tokens=special_tokens,
        alphabet=alphabet,
        merges=merges[:num_merges],
        control_tokens=control_tokens,
        stages={"pre_tokenizer": _BYTE_LEVEL | {"use_regex": False}, "decoder": _BYTE_LEVEL},
        normalized=True,
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos_token, "eos_token": eos_token}))
    return folder


def _write_bpe(
    folder, *, special_tokens, alphabet, merges, control_tokens, stages, byte_fallback=False, normalized=False
):
    """Writes tokenizer.json.

    The special tokens get the first ids, and are in the BPE vocabulary too. The control tokens are added tokens that
    are not flagged as special, and their ids follow the BPE vocabulary.
    """
    tokens = special_tokens + alphabet + [left + right for left, right in merges]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}

    added_tokens = []
    for token_id, content in enumerate(special_tokens):
        added_tokens.append(_describe_added_token(token_id, content, special=True, normalized=False))
    for token_id, content in enumerate(control_tokens, start=len(vocab)):
        added_tokens.append(_describe_added_token(token_id, content, special=False, normalized=normalized))

    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": byte_fallback}
    tokenizer_json = {"version": "1.0", "added_tokens": added_tokens, "model": model} | stages
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json))


def _describe_added_token(token_id, content, special, normalized):
    matching_options = {"single_word": False, "lstrip": False, "rstrip": False}
    return {"id": token_id, "content": content, "special": special, "normalized": normalized} | matching_options


def render_dsml_calls(*calls, version="v4"):
    """Returns DeepSeek's markup for (name, arguments) pairs. It is written independently of the code under test."""
    calls_tag = "tool_calls" if version == "v4" else " calls"
    invoke_tag = "invoke" if version == "v4" else " invoke"
    parameter_tag = "parameter" if version == "v4" else " parameter"

    def render_element(tag, attributes, body):
        return f"<｜DSML｜{tag}{attributes}>{body}</｜DSML｜{tag}>"

    def render_block(tag, attributes, lines):
        return render_element(tag, attributes, "\n" + "\n".join(lines) + "\n")

    def render_parameter(name, value):
        if isinstance(value, str):
            return render_element(parameter_tag, f' name="{name}" string="true"', value)
        return render_element(parameter_tag, f' name="{name}" string="false"', json.dumps(value, ensure_ascii=False))

    invocations = []
    for function_name, arguments in calls:
        parameters = [render_parameter(name, value) for name, value in arguments.items()]
        invocations.append(render_block(invoke_tag, f' name="{function_name}"', parameters))
    return "\n\n" + render_block(calls_tag, "", invocations)


def render_hermes_calls(*calls):
    """Returns the `<tool_call>` markup for (name, arguments) pairs, as models with a Jinja template write it."""
    text = ""
    for name, arguments in calls:
        call_json = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        text += f"\n<tool_call>\n{call_json}\n</tool_call>"
    return text


class ParsedOutput(NamedTuple):
    reasoning: str
    content: str
    calls: list  # The complete tool calls, as (name, arguments) pairs.


def collect_parts(parts):
    """Joins a list of `OutputPart` into a `ParsedOutput`."""
    texts = dict.fromkeys(["reasoning", "content", "name", "arguments"], "")
    calls = []
    for kind, text in parts:
        if kind == "end":
            calls.append((texts["name"], json.loads(texts["arguments"])))
        elif kind == "name":
            texts |= {"name": text, "arguments": ""}
        elif kind in texts:
            texts[kind] += text
    return ParsedOutput(texts["reasoning"], texts["content"], calls)
