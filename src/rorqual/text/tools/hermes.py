"""Tool calls as JSON in `<tool_call>` tags, for models with a Jinja template. Qwen and Hermes write them so."""

import json
from collections.abc import Iterator, Sequence

import msgspec

from rorqual.text.chat.conversation import Json, parse_call_arguments, to_json
from rorqual.text.chat.output_parser import OutputPart
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.json_strings import JsonStringMasker
from rorqual.text.tools.tool_grammar import ANY_TEXT, WHOLE_OBJECT_KEYWORDS, build_json_rule, get_parameters_schema

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"

_INSTRUCTION = f"""You can call these tools:
{{}}
To call one, write {OPEN_TAG}, a JSON object with its "name" and its "arguments", and {CLOSE_TAG}."""


class HermesToolFormat:
    call_ends_reasoning = False

    def __init__(self, tokenizer: Tokenizer, is_trained: bool, is_instructed: bool) -> None:
        """The model is `trained` to write these tags, or `instructed` by `spell_out`, or only forced to."""
        self.added_tokens = {
            tokenizer.added_token_ids[tag]: tag for tag in (OPEN_TAG, CLOSE_TAG) if tag in tokenizer.added_token_ids
        }
        self.supports_auto_choice, self._trained = is_trained or is_instructed, is_trained

    def create_parser(self) -> "HermesParser":
        return HermesParser()

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterator[str]:
        tags = {tag: json.dumps(tag) for tag in (OPEN_TAG, CLOSE_TAG)} | {
            tag: f"<[{id}]>" for id, tag in self.added_tokens.items()
        }
        several = parallel and (self._trained or text_first)  # an untrained model would repeat a forced call for ever
        names = [f"call_{n}" for n in range(len(functions))]
        yield from [
            f"calls: {tags[OPEN_TAG]} block",
            "block: call" + rf' ("\n" {tags[OPEN_TAG]} call)*' * several,
            rf'call: ({" | ".join(names)}) "}}\n" {tags[CLOSE_TAG]}',
        ]
        if text_first and OPEN_TAG in self.added_tokens.values():
            yield from ["start: TEXT? calls?", "TEXT: /(?s:.+)/"]
        elif text_first:
            yield from ["start: TEXT? | lead block", f"lead[lazy]: {ANY_TEXT} {tags[OPEN_TAG]}"]
            yield f"TEXT: /(?s:.+)/ & ~({ANY_TEXT} {tags[OPEN_TAG]} {ANY_TEXT})"
        for name, function in zip(names, functions, strict=True):
            head = json.dumps(f'\n{{"name": {to_json(function["name"])}, "arguments": ', ensure_ascii=False)
            schema = build_json_rule(_closed(get_parameters_schema(function)), function.get("strict") is True)
            yield from [f"{name}: {head} {name}_arguments", f"{name}_arguments: {schema}"]


def _closed(schema: Json) -> Json:
    """As in DSML, a call has only the parameters that are listed, unless the schema says otherwise."""
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = isinstance(listed, dict) and isinstance(required, list) and not WHOLE_OBJECT_KEYWORDS & schema.keys()
    closes = plain and all(str(name) in schema["properties"] for name in required)
    return ({"additionalProperties": False} if closes else {}) | schema | {"type": "object"}


def render_tools_as_text(turns: list[Json], functions: Sequence[Json]) -> list[Json]:
    """The conversation for a template that knows nothing of tools: they, their calls and results become plain text."""
    spelled: list[Json] = []
    texts: list[list[str]] = []  # the contents that each of those turns joins
    for turn in turns:
        calls = [
            {"name": call["function"]["name"], "arguments": parse_call_arguments(call)}
            for call in turn.pop("tool_calls", ())
        ]
        turn["content"] = "\n".join(
            filter(None, [turn["content"], *(f"{OPEN_TAG}\n{to_json(c)}\n{CLOSE_TAG}" for c in calls)])
        )
        if turn["role"] == "tool":
            turn |= {"role": "user", "content": f"The tool returned: {turn['content']}"}
        if spelled and spelled[-1]["role"] == turn["role"] == "user":  # many templates want the roles to alternate
            texts[-1].append(turn["content"])
        else:
            spelled.append(turn)
            texts.append([turn["content"]])
    for turn, lines in zip(spelled, texts, strict=True):
        turn["content"] = "\n".join(lines)
    if functions:
        system = spelled.pop(0) if spelled[0]["role"] == "system" else {"role": "system", "content": ""}
        instruction = _INSTRUCTION.format("\n".join(map(to_json, functions)))
        spelled.insert(0, system | {"content": f"{system['content']}\n\n{instruction}".lstrip("\n")})
    return spelled


class _Call(msgspec.Struct):
    name: str
    arguments: dict[str, msgspec.Raw] = {}


class HermesParser:
    """A call comes out in one piece, when its closing tag arrives. Tags that hold no call are content.

    What is held back is kept in lists, and only its last few characters are ever searched again.
    """

    def __init__(self) -> None:
        self._space: list[str] = []  # whitespace after the last content, which is dropped if a call follows
        self._inside: list[str] | None = None  # all that has followed an opening tag, until the closing one
        self._strings = JsonStringMasker()  # of `_inside`, where a string may hold the closing tag
        self._tail = ""  # may begin the next tag. It is held back outside the tags, and is a masked copy inside them
        self._called = False  # what is held follows a call

    def push(self, text: str) -> list[OutputPart]:
        parts: list[OutputPart] = []
        while text:
            text = self._read_content(text, parts) if self._inside is None else self._read_inside(text, parts)
        return parts

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        return self.push(spelling)

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        space = "".join(self._space)
        if self._inside is not None:
            inside = "".join(self._inside)
            return [] if is_truncated else _read_call(inside) or [OutputPart("content", space + OPEN_TAG + inside)]
        if self._called and (is_truncated or not self._tail):
            return []
        return [OutputPart("content", space + self._tail)]

    def _read_content(self, text: str, parts: list[OutputPart]) -> str:
        """Returns what follows the opening tag, if there is one."""
        before, opened, rest = (self._tail + text).partition(OPEN_TAG)
        self._tail = ""
        if opened:
            self._inside = []
        elif (start := before.rfind("<")) >= 0 and OPEN_TAG.startswith(before[start:]):
            before, self._tail = before[:start], before[start:]
        if content := before.rstrip():
            parts.append(OutputPart("content", "".join(self._space) + content))
            self._space = []
            self._called = False
        if len(content) < len(before):
            self._space.append(before[len(content) :])
        return rest

    def _read_inside(self, text: str, parts: list[OutputPart]) -> str:
        """Returns what follows the closing tag, if there is one."""
        assert self._inside is not None
        masked = self._tail + self._strings.mask(text)
        found = masked.find(CLOSE_TAG)
        if found < 0:
            self._inside.append(text)
            self._tail = masked[-len(CLOSE_TAG) :]
            return ""
        end = found + len(CLOSE_TAG) - len(self._tail)
        tagged = "".join(self._inside) + text[:end]
        call = _read_call(tagged.removesuffix(CLOSE_TAG))
        parts += call or [OutputPart("content", "".join(self._space) + OPEN_TAG + tagged)]
        self._space = []
        self._inside = None
        self._strings = JsonStringMasker()
        self._tail = ""
        self._called = bool(call)
        return text[end:]


def _read_call(text: str) -> list[OutputPart]:
    try:
        call = msgspec.json.decode(text, type=_Call)
    except (ValueError, RecursionError):
        return []
    arguments = msgspec.json.format(msgspec.json.encode(call.arguments), indent=0).decode()
    return [OutputPart("name", call.name), OutputPart("arguments", arguments), OutputPart("end")]
