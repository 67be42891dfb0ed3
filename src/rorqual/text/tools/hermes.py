"""Tool calls as JSON in `<tool_call>` tags, for models with a Jinja template. Qwen and Hermes write them so."""

import json
from collections.abc import Iterator, Sequence

import msgspec

from rorqual.text.chat.conversation import Json, arguments_of, to_json
from rorqual.text.chat.output_parser import Part
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.json_strings import StringMasker
from rorqual.text.tools.tool_grammar import ANY_TEXT, JOINT_KEYWORDS, json_rule, parameters_of

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_INSTRUCTION = f"""You can call these tools:
{{}}
To call one, write {OPEN}, a JSON object with its "name" and its "arguments", and {CLOSE}."""


class TaggedJson:
    ends_reasoning = False

    def __init__(self, tokenizer: Tokenizer, trained: bool, instructed: bool) -> None:
        """The model is `trained` to write these tags, or `instructed` by `spell_out`, or only forced to."""
        self.markers = {tokenizer.added_ids[tag]: tag for tag in (OPEN, CLOSE) if tag in tokenizer.added_ids}
        self.unprompted, self._trained = trained or instructed, trained

    def parser(self) -> "TaggedJsonParser":
        return TaggedJsonParser()

    def grammar(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterator[str]:
        tags = {tag: json.dumps(tag) for tag in (OPEN, CLOSE)} | {tag: f"<[{id}]>" for id, tag in self.markers.items()}
        several = parallel and (self._trained or text_first)  # an untrained model would repeat a forced call for ever
        names = [f"call_{n}" for n in range(len(functions))]
        yield from [
            f"calls: {tags[OPEN]} block",
            "block: call" + rf' ("\n" {tags[OPEN]} call)*' * several,
            rf'call: ({" | ".join(names)}) "}}\n" {tags[CLOSE]}',
        ]
        if text_first and OPEN in self.markers.values():
            yield from ["start: TEXT? calls?", "TEXT: /(?s:.+)/"]
        elif text_first:
            yield from ["start: TEXT? | lead block", f"lead[lazy]: {ANY_TEXT} {tags[OPEN]}"]
            yield f"TEXT: /(?s:.+)/ & ~({ANY_TEXT} {tags[OPEN]} {ANY_TEXT})"
        for name, function in zip(names, functions, strict=True):
            head = json.dumps(f'\n{{"name": {to_json(function["name"])}, "arguments": ', ensure_ascii=False)
            schema = json_rule(_closed(parameters_of(function)), function.get("strict") is True)
            yield from [f"{name}: {head} {name}_arguments", f"{name}_arguments: {schema}"]


def _closed(schema: Json) -> Json:
    """As in DSML, a call has only the parameters that are listed, unless the schema says otherwise."""
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = isinstance(listed, dict) and isinstance(required, list) and not JOINT_KEYWORDS & schema.keys()
    closes = plain and all(str(name) in schema["properties"] for name in required)
    return ({"additionalProperties": False} if closes else {}) | schema | {"type": "object"}


def spell_out(turns: list[Json], functions: Sequence[Json]) -> list[Json]:
    """The conversation for a template that knows nothing of tools: they, their calls and results become plain text."""
    spelled: list[Json] = []
    texts: list[list[str]] = []  # the contents that each of those turns joins
    for turn in turns:
        calls = [
            {"name": call["function"]["name"], "arguments": arguments_of(call)} for call in turn.pop("tool_calls", ())
        ]
        turn["content"] = "\n".join(filter(None, [turn["content"], *(f"{OPEN}\n{to_json(c)}\n{CLOSE}" for c in calls)]))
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


class TaggedJsonParser:
    """A call comes out in one piece, when its closing tag arrives. Tags that hold no call are content.

    What is held back is kept in lists, and only its last few characters are ever searched again.
    """

    def __init__(self) -> None:
        self._space: list[str] = []  # whitespace after the last content, which is dropped if a call follows
        self._inside: list[str] | None = None  # all that has followed an opening tag, until the closing one
        self._strings = StringMasker()  # of `_inside`, where a string may hold the closing tag
        self._tail = ""  # may begin the next tag. It is held back outside the tags, and is a masked copy inside them
        self._called = False  # what is held follows a call

    def push(self, text: str) -> list[Part]:
        parts: list[Part] = []
        while text:
            text = self._read_content(text, parts) if self._inside is None else self._read_inside(text, parts)
        return parts

    def push_marker(self, spelling: str) -> list[Part]:
        return self.push(spelling)

    def finish(self, cut_off: bool) -> list[Part]:
        space = "".join(self._space)
        if self._inside is not None:
            inside = "".join(self._inside)
            return [] if cut_off else _read_call(inside) or [Part("content", space + OPEN + inside)]
        if self._called and (cut_off or not self._tail):
            return []
        return [Part("content", space + self._tail)]

    def _read_content(self, text: str, parts: list[Part]) -> str:
        """Returns what follows the opening tag, if there is one."""
        before, opened, rest = (self._tail + text).partition(OPEN)
        self._tail = ""
        if opened:
            self._inside = []
        elif (start := before.rfind("<")) >= 0 and OPEN.startswith(before[start:]):
            before, self._tail = before[:start], before[start:]
        if content := before.rstrip():
            parts.append(Part("content", "".join(self._space) + content))
            self._space = []
            self._called = False
        if len(content) < len(before):
            self._space.append(before[len(content) :])
        return rest

    def _read_inside(self, text: str, parts: list[Part]) -> str:
        """Returns what follows the closing tag, if there is one."""
        assert self._inside is not None
        masked = self._tail + self._strings.mask(text)
        found = masked.find(CLOSE)
        if found < 0:
            self._inside.append(text)
            self._tail = masked[-len(CLOSE) :]
            return ""
        end = found + len(CLOSE) - len(self._tail)
        tagged = "".join(self._inside) + text[:end]
        call = _read_call(tagged.removesuffix(CLOSE))
        parts += call or [Part("content", "".join(self._space) + OPEN + tagged)]
        self._space = []
        self._inside = None
        self._strings = StringMasker()
        self._tail = ""
        self._called = bool(call)
        return text[end:]


def _read_call(text: str) -> list[Part]:
    try:
        call = msgspec.json.decode(text, type=_Call)
    except (ValueError, RecursionError):
        return []
    arguments = msgspec.json.format(msgspec.json.encode(call.arguments), indent=0).decode()
    return [Part("name", call.name), Part("arguments", arguments), Part("end")]
