"""Reads DSML as it arrives."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

import deepseek_recipe as recipe
import msgspec

from rorqual.text.chat.conversation import Json
from rorqual.text.chat.output_parser import OutputPart
from rorqual.text.tokenizer import AddedTokenText
from rorqual.text.tools.json_strings import JsonStringMasker

DSML_TOKEN = AddedTokenText("｜DSML｜")

# The recipe finds markers in text by their spelling, so it is given spellings that no reply can hold.
_ALIAS = f"\ufdd0{secrets.randbits(64)}"
_SPELLINGS = recipe.SpecialTokens(dsml=_ALIAS, thinking_end=f"\ufdd1{secrets.randbits(64)}")
_PARAMETER = re.compile(r'(?s) ?parameter name="(.*?)"(?: string="(true|false)")?>')
_MAY_BEGIN_MARKUP = re.compile("[\n<\ufdd0\ufdd1]")


class _Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[Json] | None = None


class _Entry(msgspec.Struct):
    delta: _Delta


class _Chunk(msgspec.Struct):
    """The fields of the recipe's chat completion chunk that matter here. Skipping the others saves time."""

    choices: list[_Entry]


_CHUNKS = msgspec.json.Decoder(_Chunk)


class _Arguments:
    """The JSON of a call so far. It is parsed only once, when its outermost brace closes."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._strings = JsonStringMasker()
        self._depth = 0
        self._closed = False

    def add(self, piece: str) -> bool:
        """Whether this piece completes a JSON object."""
        self._pieces.append(piece)
        masked = self._strings.mask(piece)
        self._depth += masked.count("{") - masked.count("}")
        if self._closed or self._depth or not masked.endswith("}"):
            return False
        self._closed = True
        return _is_json("".join(self._pieces))


class DsmlParser:
    """The recipe's parser, with its input mended where its output would not be JSON.

    It copies names and `string="false"` values unchecked. So a parameter's tag, and such a value, wait until whole.
    """

    def __init__(self) -> None:
        request = recipe.ConversationRequest(recipe.Conversation(), recipe.ModelVersion.DeepseekV4Pro)
        stage = recipe.ThinkingInitialStage.ContentContinuation  # it keeps leading newlines
        options = recipe.ParsingOptions(thinking_initial_stage=stage, special_tokens=_SPELLINGS)
        self._recipe = recipe.StreamProcessor(recipe.ChatCompletionRequest.chunk_generator(request, "", ""), options)
        self._recipe.push(recipe.InferenceChunk.ready())
        self._tag: str | None = None  # since the last marker, while that may be a parameter's
        self._json: tuple[str, list[str]] | None = None  # the name and the text of a value that should be JSON
        self._in_string = False
        self._before = ""  # the last two characters
        self._arguments: _Arguments | None = None  # of the unfinished call
        self._broken = False
        self._kept = 0  # characters that the recipe got and has not returned as content; never 0 after a marker

    def push(self, text: str) -> list[OutputPart]:
        self._before = (self._before + text)[-2:]
        if not self._kept and not _MAY_BEGIN_MARKUP.search(text):
            return (
                [OutputPart("content", text)] if text else []
            )  # the recipe would only return it, at several times the cost
        if self._json:
            self._json[1].append(text)
            return []
        if self._tag is None:
            return self._feed(text)
        tag = self._tag = self._tag + text
        if found := _PARAMETER.match(tag):
            self._tag, rest = None, tag[found.end() :]
            if found[2] != "true":
                self._json = found[1], [rest]
                return []
            self._in_string = True
            return self._feed(_parameter_tag(found[1], "true") + rest)
        if len(tag) < 1024 and "parameter".startswith(tag.removeprefix(" ")[:9]):
            return []
        self._tag = None
        return self._feed(tag)

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        if (self._json or self._in_string) and self._before != "</":
            return self.push(spelling)  # part of the value
        text, opens = self._tag or "", self._before.endswith("<") and self._arguments is not None
        if self._json:
            value = "".join(self._json[1]).removesuffix("</")
            text = _parameter_tag(self._json[0], "false" if _is_json(value) else "true") + value + "</"
        self._tag, self._json, self._in_string, self._before = "" if opens else None, None, False, ""
        return self._feed(text + _ALIAS)

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        self._in_string = True  # nothing can complete a call now
        end = recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop)
        return self._parts(self._recipe.push(end) + self._recipe.finish())

    def _feed(self, text: str) -> list[OutputPart]:
        self._kept += len(text)
        return self._parts(self._recipe.push(recipe.InferenceChunk.text(text))) if text else []

    def _parts(self, chunks: Sequence[Any]) -> list[OutputPart]:
        parts = []
        for chunk in chunks:
            delta = _CHUNKS.decode(chunk.to_json().replace(_ALIAS, DSML_TOKEN)).choices[0].delta
            if delta.content:
                self._kept -= len(delta.content)
                parts.append(OutputPart("content", delta.content))
            for call in delta.tool_calls or ():
                parts += self._call(call["function"])
        return parts

    def _call(self, function: Json) -> list[OutputPart]:
        self._broken |= "name" in function and self._arguments is not None  # nothing follows an unfinished call
        if self._broken:
            return []
        if "name" in function:
            self._arguments = _Arguments()
            return [OutputPart("name", function["name"])]
        if self._arguments is None:
            return []
        piece = function["arguments"]
        is_whole = self._arguments.add(piece)
        if self._in_string or not is_whole:
            return [OutputPart("arguments", piece)]
        self._arguments = None
        return [OutputPart("arguments", piece), OutputPart("end")]


def _parameter_tag(name: str, string: str) -> str:
    escaped = json.dumps(name, ensure_ascii=False).replace(" ", r"\u0020")  # the recipe ends a name at a space
    return f'parameter name={escaped} string="{string}">'


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
