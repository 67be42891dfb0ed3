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
from rorqual.errors import CheckpointError, RequestError, summarize_error
from rorqual.text.chat.conversation import Chat, Json, parse_call_arguments
from rorqual.text.chat.output_parser import ToolFormat
from rorqual.text.tokenizer import SpecialTokenEscaper, Tokenizer, unescape
from rorqual.text.tools.hermes import OPEN_TAG, HermesToolFormat, render_tools_as_text

_CONTINUATION_TAG = str(secrets.randbits(128)) + " "  # the space shows whether the template trims messages


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, tool_format: ToolFormat | None = None) -> None:
        """`calls` is how the model writes them, if that is known."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
        )
        try:
            self._template = environment.from_string(source)
            self._supports_tools = "tools" in meta.find_undeclared_variables(environment.parse(source))
        except TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template is broken at line {error.lineno}: {summarize_error(error)}"
            ) from None
        self._tokenizer = tokenizer
        self._supports_developer_role = "developer" in source
        tagged = HermesToolFormat(tokenizer, is_trained=OPEN_TAG in source, is_instructed=not self._supports_tools)
        self.tool_format = tool_format if tool_format and self._supports_tools else tagged

        # Some role and thinking markers are not flagged as special. Templates look for those in the assistant's own
        # turns, so they are quoted only in the others'.
        added = tokenizer.added_tokens.values()
        special = [token.content for token in added if token.special]
        tags = [t.content for t in added if re.fullmatch(r"<.+>|\[.+]|｜.+｜", t.content) and t.content in source]
        self._escape_special, self._escape_all = SpecialTokenEscaper(special), SpecialTokenEscaper(special + tags)

    def encode_chat(self, chat: Chat, max_tokens: int | None = None) -> tuple[str, list[int]]:
        """The prompt's text and tokens. Only the template can write a marker: one quoted in a message stays text."""
        turns, functions = chat.normalize_messages("\n"), chat.get_all_functions()
        self._tokenizer.refuse_oversized_text(
            "".join(turn["content"] for turn in turns), max_tokens
        )  # quoting takes time too
        for turn in turns:
            if turn["role"] == "latest_reminder" or (turn["role"] == "developer" and not self._supports_developer_role):
                turn["role"] = "system"
        if not self._supports_tools and (functions or any(turn.get("tool_calls") for turn in turns)):
            turns = render_tools_as_text(turns, functions)
        goes_on = chat.continue_final_message or turns[-1].get("prefix") is True
        turns = [self._escape_message(turn) for turn in turns]
        if goes_on:
            turns[-1]["content"] += _CONTINUATION_TAG
        add_generation_prompt = chat.add_generation_prompt and not goes_on
        fixed = {
            **self._tokenizer.special_tokens_map,
            "messages": turns,
            "add_generation_prompt": add_generation_prompt,
        }
        if clashes := fixed.keys() & chat.template_kwargs.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(clashes)}", "chat_template_kwargs")
        tools = [{"type": "function", "function": function} for function in functions]
        try:
            context = self._escape_all({"tools": tools or None, "documents": None} | dict(chat.template_kwargs)) | fixed
            text = self._template.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            reason = unescape(summarize_error(error))
            raise RequestError(f"the chat template refused these messages: {reason}", "messages") from None
        if goes_on:
            text = _truncate_after_final_message(text)
        self._tokenizer.refuse_oversized_text(plain := unescape(text), max_tokens)
        return plain, self._tokenizer.encode_escaped(text)

    def _escape_message(self, turn: Json) -> Json:
        if calls := turn.get("tool_calls"):  # templates expect arguments as an object
            turn["tool_calls"] = [
                {**c, "function": c["function"] | {"arguments": parse_call_arguments(c)}} for c in calls
            ]
        try:
            return dict(self._escape_special(turn) if turn["role"] == "assistant" else self._escape_all(turn))
        except RecursionError:
            raise RequestError("messages are nested too deeply", "messages") from None


def find_chat_template(folder: Path, tokenizer: Tokenizer) -> str | None:
    """The source of the model's own template."""
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):
        source = next((t.get("template") for t in source if isinstance(t, dict) and t.get("name") == "default"), None)
    return source if isinstance(source, str) else None


def _truncate_after_final_message(text: str) -> str:
    """Drops what the template wrote after the last message."""
    before, found, after = text.rpartition(_CONTINUATION_TAG.strip())
    if not found:
        raise RequestError("the chat template leaves out the message to continue", "continue_final_message")
    return (before if after.startswith(" ") else before.rstrip()).replace(_CONTINUATION_TAG, "")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only has to render them."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
