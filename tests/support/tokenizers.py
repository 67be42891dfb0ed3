"""Tiny tokenizers of the kinds that models use. All split anything outside ASCII into bytes.

They are written as JSON in the format that checkpoints have, so they are the same under every version of `tokenizers`.
"""

import json

from rorqual.checkpoint.tokenizer_backend import BYTE_OF_CHARACTER

VOCAB_SIZE = 320  # more rows than either has tokens, as in real models
BOS, EOS, TURN = 0, 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n<think>{% endif %}"
)
_SPECIAL = ["<s>", "</s>", "<|turn|>"]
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


def _added_token(id, content, special, normalized):
    stripping = {"single_word": False, "lstrip": False, "rstrip": False}
    return {"id": id, "content": content, "special": special, "normalized": normalized} | stripping


def _write_bpe(folder, *, special, alphabet, merges, markers, stages, byte_fallback=False, normalized=False):
    """The special tokens come first and are in the model too. The markers follow the model's tokens."""
    vocabulary = {piece: id for id, piece in enumerate(special + alphabet + [a + b for a, b in merges])}
    added = [_added_token(id, content, True, False) for id, content in enumerate(special)]
    added += [_added_token(id, content, False, normalized) for id, content in enumerate(markers, len(vocabulary))]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": byte_fallback}
    source = {"version": "1.0", "added_tokens": added, "model": model} | stages
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(source))


def write_tokenizer(folder, kind="byte_level", **settings):
    space = "Ġ" if kind == "byte_level" else "▁"
    merges = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o"), (space, "w"), ("E", "N"), ("EN", "D"), ("END", "!")]
    if kind == "byte_level":
        alphabet = sorted(BYTE_OF_CHARACTER)
        merges.append(("Ń", "æ"))  # the last byte of 中 and the first of 文
        stages = {"pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL}
    else:
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁helowEND!")
        stages = _SENTENCEPIECE_STAGES
    _write_bpe(
        folder,
        special=_SPECIAL,
        alphabet=alphabet,
        merges=merges,
        markers=["<think>"],
        stages=stages,
        byte_fallback=kind != "byte_level",
    )
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def render_dsml_calls(*calls, version="v4"):
    """The markup for calls, each a name and its arguments, as the format's description has it."""
    block, invoke, parameter = (
        ("tool_calls", "invoke", "parameter") if version == "v4" else (" calls", " invoke", " parameter")
    )

    def tagged(tag, attributes, inside):
        return f"<｜DSML｜{tag}{attributes}>{inside}</｜DSML｜{tag}>"

    def argument(name, value):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return tagged(parameter, f' name="{name}" string="{str(isinstance(value, str)).lower()}"', text)

    lines = [
        tagged(invoke, f' name="{name}"', "\n{}\n".format("\n".join(argument(*it) for it in given.items())))
        for name, given in calls
    ]
    return "\n\n" + tagged(block, "", "\n{}\n".format("\n".join(lines)))


def render_hermes_calls(*calls):
    """The same calls, as models with a Jinja template write them."""
    return "".join(
        f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': given}, ensure_ascii=False)}\n</tool_call>"
        for name, given in calls
    )


def collect_parts(parts):
    """The reasoning, the content and the finished calls in a reply's parts."""
    texts, calls = dict.fromkeys(["reasoning", "content", "name", "arguments"], ""), []
    for kind, text in parts:
        if kind == "end":
            calls.append((texts["name"], json.loads(texts["arguments"])))
            texts |= {"name": "", "arguments": ""}
        else:
            texts[kind] += text
    return texts["reasoning"], texts["content"], calls


def write_deepseek_tokenizer(folder, version="v4"):
    """DeepSeek's markers, flagged as its own tokenizers flag them, among exactly `VOCAB_SIZE` tokens."""
    special = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"]
    markers = [
        "<｜User｜>",
        "<｜Assistant｜>",
        "<think>",
        "</think>",
        "｜DSML｜",
        "<｜latest_reminder｜>",
        "<｜action｜>",
    ]
    markers += ["<｜title｜>", "<｜System｜>" if version == "v4.1" else "<｜search｜>"]
    # Tokens that straddle the edges of tags, as real ones do, and then enough others.
    merges = [("Ċ", "Ċ"), ("<", "/"), (">", "Ċ"), ('"', ">"), (".", "</"), ("=", '"'), ("ĊĊ", "<")]
    merges += [(a, b) for a in "Ġtaeion" for b in "tnrsaeh"]
    alphabet = sorted(BYTE_OF_CHARACTER)
    merges = merges[: VOCAB_SIZE - len(special + markers + alphabet)]
    stages = {"pre_tokenizer": _BYTE_LEVEL | {"use_regex": False}, "decoder": _BYTE_LEVEL}
    _write_bpe(
        folder, special=special, alphabet=alphabet, merges=merges, markers=markers, stages=stages, normalized=True
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": special[0], "eos_token": special[1]}))
    return folder
