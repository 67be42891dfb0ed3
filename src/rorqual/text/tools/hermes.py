"""Tool calls in the format of Hermes and Qwen, which models with a Jinja template use.

A call is a JSON object between two tags:

    <tool_call>
    {"name": "get_weather", "arguments": {"city": "Oslo"}}
    </tool_call>
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rorqual.text.chat.conversation import Json, parse_call_arguments, to_json
from rorqual.text.chat.output_parser import OutputPart
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.json_calls import (
    CallObject,
    ContentReader,
    build_arguments_rule,
    build_marker_rule,
    find_marker_tokens,
    iter_text_first_rules,
)
from rorqual.text.tools.json_strings import JsonStringMasker
from rorqual.text.tools.tool_grammar import quote

OPEN_TAG = "<tool_call>"
CLOSE_TAG = "</tool_call>"

_TOOLS_INSTRUCTION = f"""You can call these tools:
{{definitions}}
To call one, write {OPEN_TAG}, a JSON object with its "name" and its "arguments", and {CLOSE_TAG}."""


class HermesToolFormat:
    """The `ToolFormat` for JSON in `<tool_call>` tags, which may be added tokens or ordinary text."""

    call_ends_reasoning = False

    def __init__(self, tokenizer: Tokenizer, is_trained: bool, is_instructed: bool) -> None:
        """Unless the model is trained or instructed to write the tags, it writes them only under a grammar.

        Args:
            tokenizer: The model's tokenizer.
            is_trained: Whether the model's chat template contains the tags.
            is_instructed: Whether the prompt explains the tags, which `render_tools_as_text` makes it do.
        """
        self.added_tokens = find_marker_tokens(tokenizer, [OPEN_TAG, CLOSE_TAG])
        self.supports_auto_choice = is_trained or is_instructed
        self._is_trained = is_trained

    def create_parser(self, functions: Sequence[Json]) -> "HermesParser":
        return HermesParser(functions)

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterator[str]:
        open_tag = build_marker_rule(OPEN_TAG, self.added_tokens)
        close_tag = build_marker_rule(CLOSE_TAG, self.added_tokens)
        call_rules = [f"call_{i}" for i in range(len(functions))]
        # A model that was not trained on this format would repeat a forced call forever.
        allows_several_calls = parallel and (self._is_trained or text_first)

        yield f"calls: {open_tag} block"
        yield rf'block: call ("\n" {open_tag} call)*' if allows_several_calls else "block: call"
        yield rf'call: ({" | ".join(call_rules)}) "}}\n" {close_tag}'

        if text_first:
            yield "start: text_first"
            yield from iter_text_first_rules(OPEN_TAG, self.added_tokens)

        for call_rule, function in zip(call_rules, functions, strict=True):
            call_prefix = f'\n{{"name": {to_json(function["name"])}, "arguments": '
            yield f"{call_rule}: {quote(call_prefix)} {call_rule}_arguments"
            yield f"{call_rule}_arguments: {build_arguments_rule(function)}"


def render_calls_as_text(messages: list[Json]) -> None:
    """Moves each message's past calls into its content."""
    for message in messages:
        lines = [message["content"]] if message["content"] else []
        lines += [_render_call(call) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(lines)


def render_tools_as_text(messages: list[Json], functions: Sequence[Json]) -> list[Json]:
    """Rewrites a conversation for a template that ignores tools. It modifies the dicts in `messages`.

    The tools' definitions, the past calls and their results all become ordinary content.
    """
    render_calls_as_text(messages)
    for message in messages:
        if message["role"] == "tool":
            message["role"] = "user"
            message["content"] = f"The tool returned: {message['content']}"
    messages = _merge_user_messages(messages)
    if not functions:
        return messages

    system_message = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
    instruction = _TOOLS_INSTRUCTION.format(definitions="\n".join(map(to_json, functions)))
    content = f"{system_message['content']}\n\n{instruction}".lstrip("\n")
    return [system_message | {"content": content}, *messages]


def _render_call(tool_call: Json) -> str:
    call_json = to_json({"name": tool_call["function"]["name"], "arguments": parse_call_arguments(tool_call)})
    return f"{OPEN_TAG}\n{call_json}\n{CLOSE_TAG}"


def _merge_user_messages(messages: list[Json]) -> list[Json]:
    """Joins consecutive user messages, because many templates require the roles to alternate."""
    merged: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "user":
            merged.append(run[0] | {"content": "\n".join(message["content"] for message in run)})
        else:
            merged += run
    return merged


class HermesParser:
    """The `ToolCallParser` for `<tool_call>` tags.

    A call is emitted in one piece, when its closing tag arrives. Tags that do not enclose a JSON object with a name are
    content. Only the last few characters of a call are ever searched again, so the cost of a token does not grow with
    the length of the output.
    """

    def __init__(self, functions: Sequence[Json] = ()) -> None:
        self._functions = functions
        self._content = ContentReader(OPEN_TAG)
        # The text since the opening tag, or None outside the tags.
        self._call_pieces: list[str] | None = None
        # A JSON string inside a call may contain the closing tag, so strings are masked before searching for it.
        self._masker = JsonStringMasker()
        self._masked_tail = ""  # The end of `_call_pieces`, which may be the start of the closing tag.

    @property
    def in_call(self) -> bool:
        return self._call_pieces is not None

    def push(self, text: str) -> list[OutputPart]:
        parts: list[OutputPart] = []
        while text:
            if self._call_pieces is None:
                text = self._read_content(text, parts)
            else:
                text = self._read_call(self._call_pieces, text, parts)
        return parts

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        return self.push(spelling)

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        parts: list[OutputPart] = []
        if self._call_pieces is not None:
            if is_truncated:
                return []
            # The model may stop without writing the closing tag.
            self._close_call("".join(self._call_pieces), "", parts)
        return parts + self._content.finish(is_truncated)

    def _read_content(self, text: str, parts: list[OutputPart]) -> str:
        """Reads text outside the tags into `parts`. Returns the text after the opening tag, if one was found."""
        text_after_tag = self._content.read(text, parts)
        if text_after_tag is not None:
            self._call_pieces = []
        return text_after_tag or ""

    def _read_call(self, call_pieces: list[str], text: str, parts: list[OutputPart]) -> str:
        """Reads text inside the tags into `parts`. Returns the text after the closing tag, if one was found."""
        masked = self._masked_tail + self._masker.mask(text)
        tag_start = masked.find(CLOSE_TAG)
        if tag_start < 0:
            call_pieces.append(text)
            self._masked_tail = masked[-len(CLOSE_TAG) :]
            return ""

        tag_end = tag_start + len(CLOSE_TAG) - len(self._masked_tail)  # This is an offset into `text`.
        call_text = "".join(call_pieces) + text[:tag_end]
        self._close_call(call_text.removesuffix(CLOSE_TAG), CLOSE_TAG, parts)
        return text[tag_end:]

    def _close_call(self, call_text: str, close_tag: str, parts: list[OutputPart]) -> None:
        try:
            call = CallObject(call_text)
        except ValueError:
            self._content.add(OPEN_TAG + call_text + close_tag, parts)
        else:
            parts += call.to_parts(self._functions)
            self._content.end_call()

        self._call_pieces = None
        self._masker = JsonStringMasker()
        self._masked_tail = ""
