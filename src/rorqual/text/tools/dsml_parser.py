"""A streaming parser for tool calls in DSML, the markup that `dsml` describes."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import deepseek_recipe
import msgspec

from rorqual.text.chat.conversation import Json
from rorqual.text.chat.output_parser import OutputPart
from rorqual.text.tokenizer import AddedTokenText
from rorqual.text.tools.json_strings import JsonStringMasker

DSML_TOKEN = AddedTokenText("｜DSML｜")

# `deepseek-recipe` finds added tokens by their spelling in the text. It is given random spellings, which start with a
# Unicode noncharacter, so that ordinary tokens can never imitate them.
_DSML_ALIAS = f"\ufdd0{secrets.randbits(64)}"
_THINK_END_ALIAS = f"\ufdd1{secrets.randbits(64)}"
_SPECIAL_TOKENS = deepseek_recipe.SpecialTokens(dsml=_DSML_ALIAS, thinking_end=_THINK_END_ALIAS)
# Text that has none of these characters cannot start any markup.
_MARKUP_START_PATTERN = re.compile("[\n<\ufdd0\ufdd1]")

# This matches a parameter's opening tag after the DSML token. V4.1 writes the leading space, and V4 does not.
_PARAMETER_TAG_PATTERN = re.compile(r'(?s) ?parameter name="(?P<name>.*?)"(?: string="(?P<string>true|false)")?>')
_MAX_TAG_LEN = 1024


class _ChunkDelta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[Json] | None = None


class _ChunkChoice(msgspec.Struct):
    delta: _ChunkDelta


class _CompletionChunk(msgspec.Struct):
    """A chat completion chunk from `deepseek-recipe`. Unused fields are left out, which speeds up decoding."""

    choices: list[_ChunkChoice]


_CHUNK_DECODER = msgspec.json.Decoder(_CompletionChunk)


class _JsonParameter(NamedTuple):
    """A parameter whose value should be JSON, with the text of the value so far."""

    name: str
    pieces: list[str]


class _ArgumentsBuffer:
    """Collects the JSON arguments of one call, and parses them only once, when the outermost brace closes."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._masker = JsonStringMasker()
        self._brace_depth = 0
        self._is_closed = False

    def add(self, piece: str) -> bool:
        """Appends a piece, and returns whether it completes a valid JSON object."""
        self._pieces.append(piece)
        masked = self._masker.mask(piece)
        self._brace_depth += masked.count("{") - masked.count("}")
        if self._is_closed or self._brace_depth or not masked.endswith("}"):
            return False
        self._is_closed = True
        return _is_json("".join(self._pieces))


class DsmlParser:
    """The `ToolCallParser` for DSML. It wraps the stream processor of `deepseek-recipe`, and repairs its input.

    The processor copies parameter names and `string="false"` values into the arguments unchecked, which can produce
    invalid JSON. This class therefore holds back each parameter's tag, and each such value, until it is complete. It
    then escapes the name, and relabels a value that is not JSON as a string.
    """

    def __init__(self) -> None:
        self._processor = _create_stream_processor()
        # The number of characters that the processor has received and not returned as content. It is zero only while
        # the processor holds nothing back, and never after the first DSML token.
        self._num_unreturned_chars = 0
        self._last_two_chars = ""

        # The text since the last DSML token, for as long as it may be a parameter's opening tag.
        self._pending_tag: str | None = None
        self._json_parameter: _JsonParameter | None = None
        self._in_string_value = False

        self._arguments: _ArgumentsBuffer | None = None  # The arguments of the open call, if there is one.
        self._has_malformed_call = False

    def push(self, text: str) -> list[OutputPart]:
        self._last_two_chars = (self._last_two_chars + text)[-2:]
        if not self._num_unreturned_chars and not _MARKUP_START_PATTERN.search(text):
            # The processor would return this text unchanged, at several times the cost.
            return [OutputPart("content", text)] if text else []
        if self._json_parameter:
            self._json_parameter.pieces.append(text)
            return []
        if self._pending_tag is None:
            return self._feed(text)
        return self._read_tag(self._pending_tag + text)

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        in_value = self._json_parameter is not None or self._in_string_value
        if in_value and self._last_two_chars != "</":
            return self.push(spelling)  # Only a closing tag ends a value, so this token is part of the value.

        held_text = self._pending_tag or ""
        if self._json_parameter:
            value = "".join(self._json_parameter.pieces).removesuffix("</")
            opening_tag = _format_parameter_tag(self._json_parameter.name, is_string=not _is_json(value))
            held_text = opening_tag + value + "</"

        may_open_parameter = self._last_two_chars.endswith("<") and self._arguments is not None
        self._pending_tag = "" if may_open_parameter else None
        self._json_parameter = None
        self._in_string_value = False
        self._last_two_chars = ""
        return self._feed(held_text + _DSML_ALIAS)

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        # No call counts as complete inside a string value. Setting this keeps the final chunks from completing one.
        self._in_string_value = True
        end = deepseek_recipe.InferenceChunk.finish(deepseek_recipe.InferenceFinishReason.Stop)
        return self._parse_chunks(self._processor.push(end) + self._processor.finish())

    def _read_tag(self, text: str) -> list[OutputPart]:
        """Handles all the text since a DSML token that may have opened a parameter's tag."""
        match = _PARAMETER_TAG_PATTERN.match(text)
        if not match and _may_become_parameter_tag(text):
            self._pending_tag = text
            return []

        self._pending_tag = None
        if not match:
            return self._feed(text)

        value_start = text[match.end() :]
        if match["string"] != "true":
            self._json_parameter = _JsonParameter(match["name"], [value_start])
            return []
        self._in_string_value = True
        return self._feed(_format_parameter_tag(match["name"], is_string=True) + value_start)

    def _feed(self, text: str) -> list[OutputPart]:
        """Passes text to the processor, and returns the parts that it emits."""
        if not text:
            return []
        self._num_unreturned_chars += len(text)
        return self._parse_chunks(self._processor.push(deepseek_recipe.InferenceChunk.text(text)))

    def _parse_chunks(self, chunks: Sequence[Any]) -> list[OutputPart]:
        parts = []
        for chunk in chunks:
            chunk_json = chunk.to_json().replace(_DSML_ALIAS, DSML_TOKEN)
            delta = _CHUNK_DECODER.decode(chunk_json).choices[0].delta
            if delta.content:
                self._num_unreturned_chars -= len(delta.content)
                parts.append(OutputPart("content", delta.content))
            for tool_call in delta.tool_calls or ():
                parts += self._parse_function_delta(tool_call["function"])
        return parts

    def _parse_function_delta(self, function: Json) -> list[OutputPart]:
        """Converts one delta of a tool call, which holds either the function's name or a piece of its arguments."""
        starts_call = "name" in function
        if starts_call and self._arguments is not None:
            # The previous call was never completed, and no call may follow an incomplete one.
            self._has_malformed_call = True
        if self._has_malformed_call:
            return []

        if starts_call:
            self._arguments = _ArgumentsBuffer()
            return [OutputPart("name", function["name"])]
        if self._arguments is None:
            return []

        piece = function["arguments"]
        is_complete = self._arguments.add(piece)
        if self._in_string_value or not is_complete:
            return [OutputPart("arguments", piece)]
        self._arguments = None
        return [OutputPart("arguments", piece), OutputPart("end")]


def _create_stream_processor() -> deepseek_recipe.StreamProcessor:
    conversation = deepseek_recipe.Conversation()
    request = deepseek_recipe.ConversationRequest(conversation, deepseek_recipe.ModelVersion.DeepseekV4Pro)
    chunk_generator = deepseek_recipe.ChatCompletionRequest.chunk_generator(request, "", "")
    # In this initial stage, the processor keeps leading newlines.
    initial_stage = deepseek_recipe.ThinkingInitialStage.ContentContinuation
    options = deepseek_recipe.ParsingOptions(thinking_initial_stage=initial_stage, special_tokens=_SPECIAL_TOKENS)

    processor = deepseek_recipe.StreamProcessor(chunk_generator, options)
    processor.push(deepseek_recipe.InferenceChunk.ready())
    return processor


def _may_become_parameter_tag(text: str) -> bool:
    first_word = text.removeprefix(" ")[: len("parameter")]
    return len(text) < _MAX_TAG_LEN and "parameter".startswith(first_word)


def _format_parameter_tag(name: str, is_string: bool) -> str:
    """Returns a parameter's opening tag, from after the DSML token, with the name escaped as a JSON string."""
    # Spaces are escaped too, because the processor ends a name at the first space.
    escaped_name = json.dumps(name, ensure_ascii=False).replace(" ", r"\u0020")
    string_attribute = "true" if is_string else "false"
    return f'parameter name={escaped_name} string="{string_attribute}">'


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
