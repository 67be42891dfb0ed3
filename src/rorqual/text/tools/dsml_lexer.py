"""Splits a model's output into text and DSML tags, including tags that are misquoted or cut short."""

import re
from dataclasses import dataclass
from typing import Literal

from rorqual.text.tokenizer import AddedTokenText

DSML_TOKEN = AddedTokenText("｜DSML｜")

TagKind = Literal["calls", "invoke", "parameter", "unknown"]

_MAX_TAG_LEN = 1024
# A tag reaches at most to its first `>` outside its first quoted value. A newline also ends that value. Once this
# pattern matches, more text cannot change the match, so a tag does not depend on how the output is cut into tokens.
_TAG_EXTENT_PATTERN = re.compile(r'[^>"]*+(?:>|"[^"\n]*+["\n][^>]*+>)')

# V4.1 writes a space before a tag's name, and V4 does not. A word before `=` is an attribute, so the name is missing.
_TAG_NAME_PATTERN = re.compile(r" *+(?P<name>[a-z_]++(?!\s*=))?")
_TAG_END_PATTERN = re.compile(r"\s*+(?P<slash>/?)>")
_REST_OF_TAG_PATTERN = re.compile(r"[^>\n]*+>")

_QUOTES = "\"'`“”‘’\\\\"  # noqa: RUF001 (These are the characters that a model may write in place of a quote.)
_KNOWN_KEY = r"\s*+(?P<key>name|string)\s*+=\s*+"
_BEFORE_KNOWN_KEY_OR_END = r"(?=\s*+(?:/?>|(?:name|string)\s*+=))"
_ATTRIBUTE_PATTERN = re.compile(r'\s*+(?P<key>[a-z_]++)\s*+=\s*+"(?P<value>[^"\n]*+)"(?=\s*+(?:/?>|[a-z_]++\s*+=))')
_MISQUOTED_ATTRIBUTE_PATTERNS = (
    # The value's quotes are missing, doubled or of another kind.
    re.compile(rf"{_KNOWN_KEY}[{_QUOTES}]*+(?P<value>[^\s<>=/{_QUOTES}]++)[{_QUOTES}]*+{_BEFORE_KNOWN_KEY_OR_END}"),
    # The value itself has quotes or newlines, which DSML does not escape.
    re.compile(rf'(?s){_KNOWN_KEY}"(?P<value>.*?)"{_BEFORE_KNOWN_KEY_OR_END}'),
)
# In a tag without its `>`, only the closing quote shows that a value is whole.
_WHOLE_ATTRIBUTE_PATTERN = re.compile(rf'{_KNOWN_KEY}"(?P<value>[^"\n]*+)"')


@dataclass(frozen=True)
class Tag:
    """One tag. It has only the attributes that could be read with certainty."""

    kind: TagKind
    attributes: dict[str, str]
    is_closing: bool
    is_self_closing: bool = False
    is_well_formed: bool = False  # True if the tag has its `>`, and every value is properly quoted.


class DsmlLexer:
    """Finds the tags in one output. A tag begins wherever the DSML token follows `<` or `</`, and nowhere else."""

    def __init__(self) -> None:
        self._bracket = ""  # A final `<` or `</`, which is held back because the DSML token may follow.
        self._tag_text: str | None = None  # The text since the DSML token, until the tag's extent is known.
        self._is_closing = False

    @property
    def in_tag(self) -> bool:
        return self._tag_text is not None

    def push(self, text: str) -> list[Tag | str]:
        """Reads ordinary text, and returns the tags and the pieces of text that it completes."""
        text = self._bracket + text
        self._bracket = ""
        if text.endswith(("<", "</")):
            bracket_start = text.rindex("<")
            self._bracket = text[bracket_start:]
            text = text[:bracket_start]
        if self._tag_text is None:
            return [text] if text else []

        self._tag_text += text
        if len(self._tag_text) < _MAX_TAG_LEN and not _TAG_EXTENT_PATTERN.match(self._tag_text):
            return []
        return self._end_tag()

    def push_dsml_token(self) -> list[Tag | str]:
        if not self._bracket:
            return self.push(DSML_TOKEN)
        items = self._end_tag()
        self._tag_text = ""
        self._is_closing = self._bracket == "</"
        self._bracket = ""
        return items

    def finish(self) -> tuple[list[Tag | str], str]:
        """Returns the remaining tags and text, and separately a final `<` or `</`, which may be a truncated tag."""
        return self._end_tag(), self._bracket

    def _end_tag(self) -> list[Tag | str]:
        """Returns the tag that is being read, if there is one, and any text after it."""
        text = self._tag_text
        if text is None:
            return []
        self._tag_text = None

        extent = _TAG_EXTENT_PATTERN.match(text, endpos=_MAX_TAG_LEN)
        tag, tag_len = _parse_tag(extent[0] if extent else text[:_MAX_TAG_LEN], self._is_closing)
        return [tag, text[tag_len:]] if tag_len < len(text) else [tag]


def _parse_tag(text: str, is_closing: bool) -> tuple[Tag, int]:
    """Returns the tag at the start of `text`, which follows the DSML token, and the length of the tag."""
    name_match = _TAG_NAME_PATTERN.match(text)
    assert name_match is not None
    kind = _get_kind(name_match["name"])

    matches = _match_attributes(text, name_match.end(), (_ATTRIBUTE_PATTERN, *_MISQUOTED_ATTRIBUTE_PATTERNS))
    tag_end = _TAG_END_PATTERN.match(text, (matches or [name_match])[-1].end())
    if tag_end:
        attributes = {match["key"]: match["value"] for match in matches}
        harmless_keys = {"name", "string", "type"} if kind == "parameter" else {"name", "string"}
        # Any other attribute may be an argument that is out of place, and the call would lack it.
        is_readable = len(attributes) == len(matches) and attributes.keys() <= harmless_keys
        tag = Tag(
            kind=kind,
            attributes=attributes if is_readable else {},
            is_closing=is_closing,
            is_self_closing=bool(tag_end["slash"]),
            is_well_formed=is_readable and all(match.re is _ATTRIBUTE_PATTERN for match in matches),
        )
        return tag, tag_end.end()

    matches = _match_attributes(text, name_match.end(), (_WHOLE_ATTRIBUTE_PATTERN,))
    attributes_end = (matches or [name_match])[-1].end()
    if rest_of_tag := _REST_OF_TAG_PATTERN.match(text, attributes_end):
        # Something unreadable comes before the `>`, so no part of the tag can be trusted.
        return Tag(kind, {}, is_closing), rest_of_tag.end()
    return Tag(kind, {match["key"]: match["value"] for match in matches}, is_closing), attributes_end


def _match_attributes(text: str, start: int, patterns: tuple[re.Pattern[str], ...]) -> list[re.Match[str]]:
    """Matches consecutive attributes from `start` on, each with the first pattern that fits."""
    matches = []
    while match := next(filter(None, (pattern.match(text, start) for pattern in patterns)), None):
        matches.append(match)
        start = match.end()
    return matches


def _get_kind(name: str | None) -> TagKind:
    """Identifies a tag by its name, which may be cut short. The names of both V4 and V4.1 are accepted."""
    if not name:
        return "unknown"
    if "invoke".startswith(name):
        return "invoke"
    if "parameter".startswith(name):
        return "parameter"
    # The last test also accepts `function_calls`, which is V3.2's name.
    if "tool_calls".startswith(name) or "calls".startswith(name) or name.endswith("calls"):
        return "calls"
    return "unknown"
