"""Renders Jinja chat templates in a sandbox, with the settings and helpers that `transformers` gives them."""

import json
import re
import secrets
from collections.abc import Sequence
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

# This is appended to a message that the model must continue, in order to find that message's end in the rendered text.
# Its trailing space reveals whether the template trims messages.
_CONTINUATION_TAG = str(secrets.randbits(128)) + " "
# An added token that matches this pattern is treated as a control token, even if it is not flagged as special.
_CONTROL_TOKEN_PATTERN = re.compile(r"<.+>|\[.+]|｜.+｜")


class ChatTemplate:
    """A chat format that is defined by a Jinja template."""

    namespace_separator = "__"

    def __init__(self, source: str, tokenizer: Tokenizer, tool_format: ToolFormat | None = None) -> None:
        """`tool_format` is the markup in which the model writes tool calls, if that is known."""
        environment = _create_environment()
        try:
            self._template = environment.from_string(source)
            self._supports_tools = "tools" in meta.find_undeclared_variables(environment.parse(source))
        except TemplateSyntaxError as error:
            message = f"the chat template is broken at line {error.lineno}: {summarize_error(error)}"
            raise CheckpointError(message) from None
        self.source = source
        self._tokenizer = tokenizer
        self._supports_developer_role = "developer" in source

        # If the template ignores tools, `render_tools_as_text` instructs the model to use the Hermes format.
        if tool_format is None or not self._supports_tools:
            is_trained = OPEN_TAG in source
            tool_format = HermesToolFormat(tokenizer, is_trained=is_trained, is_instructed=not self._supports_tools)
        self.tool_format: ToolFormat = tool_format

        # Some role and thinking tokens are not flagged as special. Templates look for those in the assistant's own
        # messages, so they are escaped only in the other messages.
        added_tokens = tokenizer.added_tokens.values()
        special_tokens = [token.content for token in added_tokens if token.special]
        control_tokens = [
            token.content
            for token in added_tokens
            if _CONTROL_TOKEN_PATTERN.fullmatch(token.content) and token.content in source
        ]
        self._escape_special = SpecialTokenEscaper(special_tokens)
        self._escape_all = SpecialTokenEscaper(special_tokens + control_tokens)

    def get_tool_format(self, chat: Chat) -> ToolFormat:
        return self.tool_format

    def encode_chat(self, chat: Chat, max_tokens: int | None = None) -> tuple[str, list[int]]:
        """Returns the prompt's text and token ids, or refuses a prompt that is far longer than `max_tokens`.

        Only the template can write a control token. A message that spells one is encoded as plain text.
        """
        messages = chat.normalize_messages("\n")
        functions = chat.get_all_functions()
        # Escaping a huge conversation is slow, so its size is checked here as well as after rendering.
        self._tokenizer.refuse_oversized_text("".join(message["content"] for message in messages), max_tokens)

        messages = self._adapt_messages(messages, functions)
        continues_final_message = chat.continue_final_message or messages[-1].get("prefix") is True
        messages = [self._escape_message(message) for message in messages]
        if continues_final_message:
            messages[-1]["content"] += _CONTINUATION_TAG

        add_generation_prompt = chat.add_generation_prompt and not continues_final_message
        escaped_text = self._render(chat, messages, functions, add_generation_prompt)
        if continues_final_message:
            escaped_text = _truncate_after_final_message(escaped_text)

        text = unescape(escaped_text)
        self._tokenizer.refuse_oversized_text(text, max_tokens)
        return text, self._tokenizer.encode_escaped(escaped_text)

    def _adapt_messages(self, messages: list[Json], functions: Sequence[Json]) -> list[Json]:
        """Replaces the roles that the template does not know, and writes tools as text if it ignores them."""
        for message in messages:
            role = message["role"]
            if role == "latest_reminder" or (role == "developer" and not self._supports_developer_role):
                message["role"] = "system"

        if self._supports_tools:
            return messages
        uses_tools = functions or any(message.get("tool_calls") for message in messages)
        return render_tools_as_text(messages, functions) if uses_tools else messages

    def _escape_message(self, message: Json) -> Json:
        if message.get("tool_calls"):
            # Templates expect a call's arguments as an object, rather than as a string of JSON.
            message["tool_calls"] = [
                {**call, "function": call["function"] | {"arguments": parse_call_arguments(call)}}
                for call in message["tool_calls"]
            ]

        escape = self._escape_special if message["role"] == "assistant" else self._escape_all
        try:
            return dict(escape(message))
        except RecursionError:
            raise RequestError("messages are nested too deeply", "messages") from None

    def _render(self, chat: Chat, messages: list[Json], functions: Sequence[Json], add_generation_prompt: bool) -> str:
        """Runs the template on escaped messages. The tools and the caller's variables are escaped here."""
        reserved_variables = {
            **self._tokenizer.special_tokens_map,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
        }
        if conflicts := reserved_variables.keys() & chat.template_kwargs.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(conflicts)}", "chat_template_kwargs")

        tools = [{"type": "function", "function": function} for function in functions]
        try:
            user_variables = {"tools": tools or None, "documents": None, **chat.template_kwargs}
            return self._template.render(self._escape_all(user_variables) | reserved_variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = unescape(summarize_error(error))
            raise RequestError(f"the chat template refused these messages: {reason}", "messages") from None


def find_chat_template(folder: Path, tokenizer: Tokenizer) -> str | None:
    """Returns the source of the model's own template, from chat_template.jinja or else from tokenizer_config.json."""
    path = folder / "chat_template.jinja"
    if path.is_file():
        return read_text(path)

    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):
        # The model has several named templates.
        defaults = [entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default"]
        source = defaults[0].get("template") if defaults else None
    return source if isinstance(source, str) else None


def _truncate_after_final_message(text: str) -> str:
    """Drops `_CONTINUATION_TAG`, and everything that the template wrote after it."""
    before, tag, after = text.rpartition(_CONTINUATION_TAG.strip())
    if not tag:
        raise RequestError("the chat template leaves out the message to continue", "continue_final_message")
    if not after.startswith(" "):
        # The template trims messages, and the tag kept it from trimming the end of this one.
        before = before.rstrip()
    return before.replace(_CONTINUATION_TAG, "")


def _create_environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(date_format: str) -> str:
    return datetime.now().strftime(date_format)


class _GenerationTag(Extension):
    """Renders the body of a `{% generation %}` block unchanged. The tag marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares this attribute as a mutable set.)

    def parse(self, parser: Parser) -> nodes.Node:
        lineno = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=lineno)
