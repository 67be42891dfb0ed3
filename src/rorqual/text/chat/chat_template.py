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

from rorqual.checkpoint.source import NAMED_TEMPLATES_FOLDER, read_text
from rorqual.errors import CheckpointError, RequestError, summarize_error
from rorqual.text.chat.conversation import SYSTEM_ROLES, Chat, Json, parse_call_arguments, replace_surrogates, to_json
from rorqual.text.chat.output_parser import ToolFormat
from rorqual.text.chat.template_history import adapt_history, complete_definition
from rorqual.text.chat.template_traits import probe_tool_format, probe_traits
from rorqual.text.tokenizer import SpecialTokenEscaper, Tokenizer, unescape
from rorqual.text.tools.hermes import OPEN_TAG, HermesToolFormat, render_calls_as_text, render_tools_as_text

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

        self._traits = probe_traits(self._try_render, self._supports_tools)
        # Many templates write any role that they are given, although their model has never seen this one.
        self._supports_developer_role = "developer" in source and not self._traits.needs_developer_as_system
        self.tool_format: ToolFormat
        if self._supports_tools:
            self.tool_format = tool_format or probe_tool_format(self._try_render, self._traits, source, tokenizer)
        else:
            # `render_tools_as_text` instructs the model to use the Hermes format.
            self.tool_format = HermesToolFormat(tokenizer, is_trained=OPEN_TAG in source, is_instructed=True)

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
        messages, functions = _normalize_chat(chat)
        # Escaping a huge conversation is slow, so its size is checked here as well as after rendering.
        contents = replace_surrogates("".join(message["content"] for message in messages))
        self._tokenizer.refuse_oversized_text(contents, max_tokens)

        messages = self._adapt_messages(messages, functions)
        if self._traits.needs_complete_definitions:
            functions = [complete_definition(function) for function in functions]
        continues_final_message = chat.continue_final_message or messages[-1].get("prefix") is True
        messages = [self._escape_message(message) for message in messages]
        if continues_final_message:
            messages[-1]["content"] += _CONTINUATION_TAG

        add_generation_prompt = chat.add_generation_prompt and not continues_final_message
        escaped_text = replace_surrogates(self._render(chat, messages, functions, add_generation_prompt))
        if continues_final_message:
            escaped_text = _truncate_after_final_message(escaped_text)

        text = unescape(escaped_text)
        self._tokenizer.refuse_oversized_text(text, max_tokens)
        return text, self._tokenizer.encode_escaped(escaped_text)

    def _adapt_messages(self, messages: list[Json], functions: Sequence[Json]) -> list[Json]:
        """Rewrites the messages into a history that the template accepts, and in which it leaves nothing out."""
        for message in messages:
            role = message["role"]
            if role == "latest_reminder" or (role == "developer" and not self._supports_developer_role):
                message["role"] = "system"
            # Templates take the mere presence of this key for a call.
            if tool_calls := message.pop("tool_calls", None):
                message["tool_calls"] = [_convert_call(call) for call in tool_calls]

        if self._supports_tools:
            if self._traits.ignores_past_calls and isinstance(self.tool_format, HermesToolFormat):
                render_calls_as_text(messages)
        elif functions or any("tool_calls" in message for message in messages):
            messages = render_tools_as_text(messages, functions)
        return adapt_history(messages, self._traits)

    def _escape_message(self, message: Json) -> Json:
        escape = self._escape_special if message["role"] == "assistant" else self._escape_all
        try:
            escaped = dict(escape(message))
        except RecursionError:
            raise RequestError("messages are nested too deeply", "messages") from None

        for call in escaped.get("tool_calls", ()):
            call["function"]["name"] = self._escape_all(call["function"]["name"])
        return escaped

    def _try_render(self, messages: list[Json], functions: list[Json]) -> str | None:
        """Renders a test chat, or returns None if the template refuses it."""
        try:
            return self._template.render(
                **self._tokenizer.special_tokens_map,
                messages=messages,
                tools=_wrap_functions(functions),
                documents=None,
                add_generation_prompt=True,
            )
        except Exception:  # A template is a program, and can fail in any way.
            return None

    def _render(self, chat: Chat, messages: list[Json], functions: Sequence[Json], add_generation_prompt: bool) -> str:
        """Runs the template on escaped messages. The tools and the caller's variables are escaped here."""
        reserved_variables = {
            **self._tokenizer.special_tokens_map,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
        }
        if conflicts := reserved_variables.keys() & chat.template_kwargs.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(conflicts)}", "chat_template_kwargs")

        try:
            user_variables = {"tools": _wrap_functions(functions), "documents": None, **chat.template_kwargs}
            return self._template.render(self._escape_all(user_variables) | reserved_variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = unescape(summarize_error(error))
            raise RequestError(f"the chat template refused these messages: {reason}", "messages") from None


class NamedChatTemplates:
    """A chat format with a second template for chats that have tools, which `transformers` names `tool_use`."""

    namespace_separator = ChatTemplate.namespace_separator

    def __init__(self, default: ChatTemplate, tool_use: ChatTemplate) -> None:
        self.source = default.source
        self._default = default
        self._tool_use = tool_use

    def get_tool_format(self, chat: Chat) -> ToolFormat:
        return self._select_template(chat).tool_format

    def encode_chat(self, chat: Chat, max_tokens: int | None = None) -> tuple[str, list[int]]:
        return self._select_template(chat).encode_chat(chat, max_tokens)

    def _select_template(self, chat: Chat) -> ChatTemplate:
        chat.check_messages()
        return self._tool_use if chat.get_callable_functions() else self._default


def find_chat_template(folder: Path, tokenizer: Tokenizer, name: str = "default") -> str | None:
    """Returns the source of one of the model's own templates, from its own file or else from tokenizer_config.json."""
    default_path = folder / "chat_template.jinja"
    path = default_path if name == "default" else folder / NAMED_TEMPLATES_FOLDER / f"{name}.jinja"
    if path.is_file():
        return read_text(path)
    if default_path.is_file():
        return None  # As in `transformers`, that file replaces every template in tokenizer_config.json.

    templates = tokenizer.config.get("chat_template")
    if isinstance(templates, list):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates if isinstance(entry, dict)}
    elif not isinstance(templates, dict):
        templates = {"default": templates}
    source = templates.get(name)
    return source if isinstance(source, str) else None


def _normalize_chat(chat: Chat) -> tuple[list[Json], list[Json]]:
    """Returns the normalized messages, and the functions that the template lists.

    Tools that arrive late are described in the text of their message. Only the template's list explains how to call a
    tool, so the first to arrive go into that list if it would be empty.
    """
    chat.check_messages()
    functions = chat.get_all_functions()
    messages = []
    for message in chat.normalize_messages("\n", inline_added_tools=bool(functions)):
        added_functions = message.pop("added_functions", None)
        if added_functions and functions:
            message["content"] = "\n".join([message["content"], *map(to_json, added_functions)]).lstrip("\n")
        elif added_functions:
            functions = added_functions
            if message["role"] in SYSTEM_ROLES and not message["content"]:
                continue
        messages.append(message)
    return messages or [{"role": "system", "content": ""}], functions


def _convert_call(call: Json) -> Json:
    """Returns a past call as most templates expect it: the name comes first, and the arguments are an object."""
    return call | {"function": {"name": call["function"]["name"], "arguments": parse_call_arguments(call)}}


def _wrap_functions(functions: Sequence[Json]) -> list[Json] | None:
    return [{"type": "function", "function": function} for function in functions] or None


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
