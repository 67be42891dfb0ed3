"""A streaming parser for tool calls in DSML, the markup that `dsml` describes.

Without a grammar, a model's markup is sometimes wrong. The parser recovers it where the meaning is plain:

- A tag that begins a sibling, or closes a parent, ends whatever is still open.
- An `invoke` is a call wherever it stands, and all text outside calls is content.
- Tags that carry nothing, such as an empty block or a closing tag with nothing open, are dropped.

Where the meaning is not plain, the call is reported as unreadable, because an agent runs whatever call it is given.
"""

from collections.abc import Sequence

from rorqual.text.chat.conversation import Json
from rorqual.text.chat.output_parser import UNREADABLE, OutputPart
from rorqual.text.tools.arguments import find_function
from rorqual.text.tools.dsml_call import DsmlCall
from rorqual.text.tools.dsml_lexer import DSML_TOKEN, DsmlLexer, Tag


class DsmlParser:
    """The `ToolCallParser` for DSML. It follows the nesting of the tags, and leaves each call's body to `DsmlCall`."""

    def __init__(self, functions: Sequence[Json]) -> None:
        self._functions = functions
        self._lexer = DsmlLexer()
        self._parts: list[OutputPart] = []  # The parts that have not been returned yet.

        self._call: DsmlCall | None = None
        # A self-closed call stays in `_call` until the next tag or text shows that it has no body.
        self._is_call_self_closed = False
        self._in_block = False
        self._skips_text = False  # True from an unreadable tag outside any call until the next tag.

        # Whitespace that is dropped if a tag follows: any after a tag, and otherwise only newlines.
        self._whitespace: list[str] = []
        self._is_after_tag = False  # True if no content has followed the last tag.

        # These detect markup that announces a call and then has none, which must not pass for a finished answer.
        self._awaits_call = False
        self._has_output = False  # True once there has been any content or call.
        self._has_stray_invoke_end = False

    @property
    def in_call(self) -> bool:
        return self._call.is_readable if self._call else self._awaits_call

    def push(self, text: str) -> list[OutputPart]:
        self._read(self._lexer.push(text))
        return self._take_parts()

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        if spelling == DSML_TOKEN:
            self._read(self._lexer.push_dsml_token())
        elif self._call and self._call.in_value and not self._lexer.in_tag:
            self._read(self._lexer.push(spelling))  # `<think>` and `</think>` are text only inside a value.
        return self._take_parts()

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        items, bracket = self._lexer.finish()
        self._read(items)

        if self._is_call_self_closed:
            self._close_call()
        if self._call:
            self._call.cut_off(bracket)
        elif self._awaits_call:
            self._parts.append(UNREADABLE)
        elif not self._is_after_tag and (self._whitespace or bracket):
            self._parts.append(OutputPart("content", "".join(self._whitespace) + bracket))
        return self._take_parts()

    def _take_parts(self) -> list[OutputPart]:
        parts = self._parts.copy()
        self._parts.clear()  # The open call appends to this same list.
        return parts

    def _read(self, items: list[Tag | str]) -> None:
        for item in items:
            if isinstance(item, Tag):
                self._read_tag(item)
            else:
                self._read_text(item)

    def _read_text(self, text: str) -> None:
        if self._call and self._is_call_self_closed and not text.isspace():
            if text.lstrip().startswith("{") and self._call.parameters:
                self._reject_self_closed_call(self._call)
            else:
                self._close_call()
        if self._call and not self._is_call_self_closed:
            self._call.add_text(text)
        elif not self._skips_text:
            self._add_content(text)

    def _add_content(self, text: str) -> None:
        content = "" if self._is_after_tag and text.isspace() else text.rstrip("\n")
        if content:
            self._parts.append(OutputPart("content", "".join(self._whitespace) + content))
            self._whitespace = []
            self._is_after_tag = False
            self._awaits_call = False
            self._has_output = True
        if len(content) < len(text):
            self._whitespace.append(text[len(content) :])

    def _read_tag(self, tag: Tag) -> None:
        self._parts.append(OutputPart("markup"))
        self._whitespace = []
        self._is_after_tag = True
        self._skips_text = False

        if self._call and self._is_call_self_closed:
            if tag.kind == "parameter" and tag.attributes.get("name") in self._call.parameters:
                self._reject_self_closed_call(self._call)
            else:
                self._close_call()

        if tag.kind == "invoke":
            self._read_invoke_tag(tag)
        elif tag.kind == "calls" and "name" not in tag.attributes:
            self._read_block_tag(tag)
        elif self._call is None:
            self._read_tag_outside_call(tag)
        elif tag.is_closing:
            # An unknown closing tag ends at most a value. Some later tag ends the call.
            self._call.close_parameter()
        elif tag.kind == "parameter":
            self._call.open_parameter(tag)
        else:
            self._call.reject()

    def _read_invoke_tag(self, tag: Tag) -> None:
        if tag.is_closing:
            if self._call is None and self._in_block:
                self._has_stray_invoke_end = True
            self._close_call()
            return

        name = tag.attributes.get("name", "")
        is_doubled = self._call is not None and self._call.is_empty and self._call.name == name
        if not is_doubled:
            self._close_call()
            self._call = DsmlCall(name, find_function(name, self._functions), self._parts)
        self._is_call_self_closed = tag.is_self_closing
        self._awaits_call = False
        self._has_output = True

    def _read_block_tag(self, tag: Tag) -> None:
        if self._call and self._call.is_empty and self._call.parameters and not tag.is_closing:
            self._call.reject()  # The model has started over, or the call's parameters follow. Neither means `{}`.
        self._close_call()
        if tag.is_closing or tag.is_self_closing:
            self._in_block = False
            # If the end of a call is all that the output has, that call has lost its opening tag.
            self._awaits_call = self._has_stray_invoke_end and not self._has_output
        elif not self._in_block:
            self._in_block = True
            self._awaits_call = True

    def _read_tag_outside_call(self, tag: Tag) -> None:
        """Reads a parameter's tag or an unknown one."""
        if tag.is_closing:
            return
        if tag.kind == "unknown" and not tag.attributes and not self._in_block:
            self._awaits_call = True  # This may be what is left of a block's opening tag.
            return
        # The tag belongs to a call whose name is unknown.
        self._parts.append(UNREADABLE)
        self._skips_text = not tag.is_self_closing

    def _reject_self_closed_call(self, call: DsmlCall) -> None:
        """Handles a call that seems to have a body after all. Both `{}` and that body could be the wrong arguments."""
        call.reject()
        self._is_call_self_closed = False

    def _close_call(self) -> None:
        if self._call:
            self._call.close()
        self._call = None
        self._is_call_self_closed = False
