"""Turns the body of one DSML `invoke` into the parts of a tool call."""

from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from rorqual.text.chat.conversation import Json, is_valid_tool_name
from rorqual.text.chat.output_parser import UNREADABLE, OutputPart
from rorqual.text.tools.arguments import find_parameters, is_json, may_be_wrapper, read_arguments, unwrap_arguments
from rorqual.text.tools.dsml_lexer import Tag
from rorqual.text.tools.json_strings import JsonStringMasker

_IS_STRING_BY_ATTRIBUTE = {"true": True, "false": False}


@dataclass
class _Parameter:
    """A parameter whose value is still being read."""

    name: str
    is_string: bool | None  # This is None if the tag does not say.
    is_announced: bool  # True if its name has been emitted. A string value is then emitted as it arrives.
    pieces: list[str] = field(default_factory=list)
    # A final newline is kept out of `pieces`, because it belongs to the value only if a closing tag follows.
    ends_in_newline: bool = False


class DsmlCall:
    """One `invoke`, whose body is either parameters or one JSON object. It appends its parts to a shared list.

    Nothing is emitted before the first parameter, since a client would take a name without arguments for a call with
    `{}`. If the call later proves unreadable, the JSON of its arguments is never closed.
    """

    def __init__(self, name: str, function: Json | None, parts: list[OutputPart]) -> None:
        """`function` is the tool's definition, or None if the tool is unknown."""
        self.name = name
        self.is_readable = True
        self._function = function
        self._parts = parts

        self._parameter: _Parameter | None = None
        self._values: dict[str, str] = {}  # The JSON text of each finished parameter.
        self._has_begun = False  # True once the call's name has been emitted.
        self._body_pieces: list[str] = []  # The text of a body that is a JSON object.
        self._body_masker = JsonStringMasker()

        if not is_valid_tool_name(name):
            self.reject()

    @property
    def is_empty(self) -> bool:
        return self.is_readable and not (self._parameter or self._values or self._body_pieces)

    @property
    def in_value(self) -> bool:
        """True inside a parameter, or inside a string of a JSON body."""
        return self._parameter is not None or self._body_masker.in_string

    @cached_property
    def parameters(self) -> Json:
        """The schema of each parameter that the tool's definition names."""
        return find_parameters(self._function)

    def add_text(self, text: str) -> None:
        if not self.is_readable:
            return
        if self._parameter:
            self._add_value_text(self._parameter, text)
        elif self._body_pieces or (text.lstrip().startswith("{") and not self._values):
            self._body_pieces.append(text if self._body_pieces else text.lstrip())
            self._body_masker.mask(text)
        elif not text.isspace():
            # This may be the value of a parameter that has lost its opening tag.
            self.reject()

    def open_parameter(self, tag: Tag) -> None:
        name = tag.attributes.get("name")
        is_string = _IS_STRING_BY_ATTRIBUTE.get(tag.attributes.get("string", "").lower())
        previous = self._parameter
        if previous and tag.is_well_formed and not tag.attributes:
            self.close_parameter()  # This is a closing tag that has lost its slash.
            return

        if previous and not previous.pieces and (previous.name, previous.is_string) == (name, is_string):
            previous.ends_in_newline = False  # The opening tag is doubled.
        else:
            self._end_parameter(keeps_newline=False)
            if name is None or (is_string is None and self._may_be_cut_short(tag)) or self._body_pieces:
                self.reject()
            elif self.is_readable:
                self._begin_parameter(name, is_string)
        if tag.is_self_closing:
            self.close_parameter()

    def close_parameter(self) -> None:
        if self._body_pieces:
            self.reject()  # The JSON was the value of a parameter that has lost its opening tag.
        self._end_parameter(keeps_newline=True)

    def close(self) -> None:
        """Emits the rest of the call, unless it is unreadable."""
        self._end_parameter(keeps_newline=False)
        if not self.is_readable:
            return

        if self._has_begun:
            self._emit("}")
        elif not self._body_pieces:
            self._emit(unwrap_arguments("{" + self._format_members() + "}", self._function))
        elif arguments := read_arguments("".join(self._body_pieces), self._function):
            self._emit(arguments)
        else:
            self.reject()
            return
        self._parts.append(OutputPart("end"))

    def cut_off(self, last_text: str) -> None:
        """Ends the output inside this call, which is then unreadable because more parameters might have followed."""
        if self._parameter:
            self._extend_value(self._parameter, "\n" + last_text if self._parameter.ends_in_newline else last_text)
        self.reject()

    def reject(self) -> None:
        """Marks the call as unreadable. The rest of its body is then ignored."""
        if self.is_readable:
            self._parts.append(UNREADABLE)
        self.is_readable = False
        self._parameter = None

    def _may_be_cut_short(self, tag: Tag) -> bool:
        """Returns whether a parameter's tag that lacks a valid last attribute may have run into its value."""
        if not tag.is_well_formed or "string" in tag.attributes:
            return True
        name = tag.attributes["name"]
        return bool(self.parameters) and name not in self.parameters and not may_be_wrapper(name, self._function)

    def _begin_parameter(self, name: str, is_string: bool | None) -> None:
        # A repeated parameter is only compared with the first, and a wrapper must prove to be the only parameter.
        is_held_back = name in self._values or (not self._values and may_be_wrapper(name, self._function))
        self._parameter = _Parameter(name, is_string, is_announced=not is_held_back)
        if is_held_back:
            return

        earlier_members = "" if self._has_begun else "{" + self._format_members()
        separator = ", " if self._values else ""
        opening_quote = '"' if is_string else ""
        self._emit(f"{earlier_members}{separator}{_quote(name)}: {opening_quote}")

    def _add_value_text(self, parameter: _Parameter, text: str) -> None:
        if parameter.ends_in_newline:
            text = "\n" + text
        parameter.ends_in_newline = text.endswith("\n")
        self._extend_value(parameter, text.removesuffix("\n"))

    def _extend_value(self, parameter: _Parameter, text: str) -> None:
        if not text:
            return
        parameter.pieces.append(text)
        if parameter.is_announced and parameter.is_string:
            self._emit(_quote(text)[1:-1])

    def _end_parameter(self, keeps_newline: bool) -> None:
        """Finishes the open parameter, if there is one."""
        parameter = self._parameter
        if parameter is None:
            return
        self._parameter = None
        if parameter.ends_in_newline and keeps_newline:
            self._extend_value(parameter, "\n")

        value = self._encode_value(parameter)
        if self._values.setdefault(parameter.name, value) != value:
            self.reject()  # Two values leave the meaning open, and one of them may belong to another call.
        elif parameter.is_announced:
            self._emit('"' if parameter.is_string else value)

    def _encode_value(self, parameter: _Parameter) -> str:
        """Returns a value as JSON. Text that should be JSON but is not becomes a string."""
        text = "".join(parameter.pieces)
        if parameter.is_string or not is_json(text):
            return _quote(text)

        value = text.strip()
        if parameter.is_string is None and not value.startswith('"'):
            schema = self.parameters.get(parameter.name)
            if isinstance(schema, dict) and schema.get("type") == "string":
                return _quote(text)
        return value

    def _format_members(self) -> str:
        return ", ".join(f"{_quote(name)}: {value}" for name, value in self._values.items())

    def _emit(self, arguments: str) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._parts.append(OutputPart("name", self.name))
        self._parts.append(OutputPart("arguments", arguments))


def _quote(text: str) -> str:
    return msgspec.json.encode(text).decode()
