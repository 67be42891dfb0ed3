"""Chat templates, run in Jinja's sandbox with the settings and helpers that `transformers` gives them."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rorqual.checkpoint.source import read_text
from rorqual.errors import CheckpointError, RequestError, one_line
from rorqual.text.tokenizer import Quoter, Tokenizer, unquote

Message = Mapping[str, Any]

_CUT = str(secrets.randbits(128)) + " "  # the space shows whether the template trims messages


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is broken at line {error.lineno}: {one_line(error)}") from None
        self._tokenizer = tokenizer
        self._knows_developer = "developer" in source

        # Some role and thinking markers are not flagged as special. Templates look for those in the assistant's own
        # turns, so they are quoted only in the others'.
        added = tokenizer.added_tokens.values()
        special = [token.content for token in added if token.special]
        tags = [t.content for t in added if re.fullmatch(r"<.+>|\[.+]", t.content) and t.content in source]
        self._quote_special, self._quote_all = Quoter(special), Quoter(special + tags)

    def encode(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> tuple[str, list[int]]:
        """The prompt's text and tokens. Only the template can write a marker: one quoted in a message stays text."""
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list with at least one message", "messages")
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=false", "continue_final_message")
        turns = [self._turn(message, f"messages[{n}]") for n, message in enumerate(messages)]
        if continue_final_message:
            turns[-1]["content"] += _CUT
        fixed = {**self._tokenizer.named_tokens, "messages": turns, "add_generation_prompt": add_generation_prompt}
        if clashes := fixed.keys() & (variables or {}).keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(clashes)}", "chat_template_kwargs")
        try:
            context = {"tools": None, "documents": None} | self._quote_all(dict(variables or {})) | fixed
            text = self._template.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            reason = unquote(one_line(error))
            raise RequestError(f"the chat template refused these messages: {reason}", "messages") from None
        if continue_final_message:
            text = _cut(text)
        return unquote(text), self._tokenizer.encode_quoted(text)

    def _turn(self, message: Message, where: str) -> dict[str, Any]:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"{where} must be an object with a role and content", "messages")
        turn = {key: value for key, value in message.items() if value is not None}
        if "content" not in turn and turn["role"] != "assistant":
            raise RequestError(f"{where} has no content", "messages")
        turn["content"] = _text_of(turn.get("content", ""), where)
        if turn["role"] == "developer" and not self._knows_developer:
            turn["role"] = "system"
        try:
            return dict(self._quote_special(turn) if turn["role"] == "assistant" else self._quote_all(turn))
        except RecursionError:
            raise RequestError(f"{where} is nested too deeply", "messages") from None


def find_chat_template(folder: Path, tokenizer: Tokenizer) -> str | None:
    """The source of the model's own template."""
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    source = tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        source = next((t.get("template") for t in source if isinstance(t, dict) and t.get("name") == "default"), None)
    return source if isinstance(source, str) else None


def _text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError(
        f"{where}.content must be a string or text parts: images and other media are not supported", "messages"
    )


def _cut(text: str) -> str:
    """Drops what the template wrote after the last message."""
    before, found, after = text.rpartition(_CUT.strip())
    if not found:
        raise RequestError("the chat template leaves out the message to continue", "continue_final_message")
    return (before if after.startswith(" ") else before.rstrip()).replace(_CUT, "")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only has to render them."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
