"""Chat templates, run in Jinja's sandbox with the settings and helpers that `transformers` gives them."""

import json
import re
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rorqual.checkpoint.source import read_text
from rorqual.errors import CheckpointError, RequestError, one_line
from rorqual.text.chat.conversation import Chat, Json, arguments_of
from rorqual.text.chat.output_parser import CallSyntax
from rorqual.text.tokenizer import Quoter, Tokenizer, unquote
from rorqual.text.tools.hermes import OPEN, TaggedJson, spell_out

_CUT = str(secrets.randbits(128)) + " "  # the space shows whether the template trims messages


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, calls: CallSyntax | None = None) -> None:
        """`calls` is how the model writes them, if that is known."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = environment.from_string(source)
            self._knows_tools = "tools" in meta.find_undeclared_variables(environment.parse(source))
        except TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is broken at line {error.lineno}: {one_line(error)}") from None
        self._tokenizer = tokenizer
        self._knows_developer = "developer" in source
        tagged = TaggedJson(tokenizer, trained=OPEN in source, instructed=not self._knows_tools)
        self.calls = calls if calls and self._knows_tools else tagged

        # Some role and thinking markers are not flagged as special. Templates look for those in the assistant's own
        # turns, so they are quoted only in the others'.
        added = tokenizer.added_tokens.values()
        special = [token.content for token in added if token.special]
        tags = [t.content for t in added if re.fullmatch(r"<.+>|\[.+]|｜.+｜", t.content) and t.content in source]
        self._quote_special, self._quote_all = Quoter(special), Quoter(special + tags)

    def encode_chat(self, chat: Chat, most_tokens: int | None = None) -> tuple[str, list[int]]:
        """The prompt's text and tokens. Only the template can write a marker: one quoted in a message stays text."""
        turns, functions = chat.turns("\n"), chat.all_functions()
        self._tokenizer.refuse_huge("".join(turn["content"] for turn in turns), most_tokens)  # quoting takes time too
        for turn in turns:
            if turn["role"] == "latest_reminder" or (turn["role"] == "developer" and not self._knows_developer):
                turn["role"] = "system"
        if not self._knows_tools and (functions or any(turn.get("tool_calls") for turn in turns)):
            turns = spell_out(turns, functions)
        goes_on = chat.continue_final_message or turns[-1].get("prefix") is True
        turns = [self._quoted(turn) for turn in turns]
        if goes_on:
            turns[-1]["content"] += _CUT
        add_generation_prompt = chat.add_generation_prompt and not goes_on
        fixed = {**self._tokenizer.named_tokens, "messages": turns, "add_generation_prompt": add_generation_prompt}
        if clashes := fixed.keys() & chat.variables.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(clashes)}", "chat_template_kwargs")
        tools = [{"type": "function", "function": function} for function in functions]
        try:
            context = self._quote_all({"tools": tools or None, "documents": None} | dict(chat.variables)) | fixed
            text = self._template.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            reason = unquote(one_line(error))
            raise RequestError(f"the chat template refused these messages: {reason}", "messages") from None
        if goes_on:
            text = _cut(text)
        self._tokenizer.refuse_huge(plain := unquote(text), most_tokens)
        return plain, self._tokenizer.encode_quoted(text)

    def _quoted(self, turn: Json) -> Json:
        if calls := turn.get("tool_calls"):  # templates expect arguments as an object
            turn["tool_calls"] = [{**c, "function": c["function"] | {"arguments": arguments_of(c)}} for c in calls]
        try:
            return dict(self._quote_special(turn) if turn["role"] == "assistant" else self._quote_all(turn))
        except RecursionError:
            raise RequestError("messages are nested too deeply", "messages") from None


def find_chat_template(folder: Path, tokenizer: Tokenizer) -> str | None:
    """The source of the model's own template."""
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    source = tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        source = next((t.get("template") for t in source if isinstance(t, dict) and t.get("name") == "default"), None)
    return source if isinstance(source, str) else None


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
