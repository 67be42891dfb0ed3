"""Renders the prompts of DeepSeek V4 and V4.1, exactly as the encoders in DeepSeek's model repositories do.

DeepSeek's `deepseek-recipe` package supplies the fixed passages, such as the instructions for tools. The turns are laid
out here, because the package follows DeepSeek's hosted API rather than those encoders: it moves later system messages,
rewrites tools, and spells some past tool calls differently. Where an encoder has no form for something, the package's
form is used, except that nothing moves to the front of the prompt, which would lose the cached prefix.

A prompt is built as a list of pieces. An `AddedTokenText` piece is one added token, and any other piece is plain text.
A preamble is what the package renders before the assistant's first turn when the system message is empty. A passage is
the text that tools or a response schema add to a preamble.
"""

import logging
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import deepseek_recipe

from rorqual.checkpoint.source import V4_ENCODER_FILE, read_text
from rorqual.errors import RequestError
from rorqual.text.chat.conversation import REMINDER_END, REMINDER_START, Chat, Json, replace_surrogates, to_json
from rorqual.text.tokenizer import AddedTokenText, Tokenizer
from rorqual.text.tools.dsml import DsmlToolFormat

logger = logging.getLogger(__name__)

_EOS = AddedTokenText("<｜end▁of▁sentence｜>")
_THINK_START = AddedTokenText("<think>")
_THINK_END = AddedTokenText("</think>")
_SYSTEM = AddedTokenText("<｜System｜>")
_USER = AddedTokenText("<｜User｜>")
_ASSISTANT = AddedTokenText("<｜Assistant｜>")
_LATEST_REMINDER = AddedTokenText("<｜latest_reminder｜>")

_UPDATED_TOOLS_HEADING = "\n\n### Updated Tool Schemas\n\n"

# This token starts a turn of each role, except for the first turn and the assistant's. V4 has no later system turns.
_ROLE_TOKENS = {
    "system": _SYSTEM,
    "developer": _USER,
    "user": _USER,
    "tool": _USER,
    "latest_reminder": _LATEST_REMINDER,
}
_ROLES = (*_ROLE_TOKENS, "assistant")
# A message's `task` asks the model for a short label, such as a title, in place of an ordinary reply.
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")
_TEMPLATE_KWARGS = ("thinking", "enable_thinking", "thinking_mode", "reasoning_effort", "drop_thinking")
# Keys of a message that DeepSeek's encoders read and rorqual refuses, each with the alternative that the error offers.
_UNSUPPORTED_MESSAGE_KEYS = {
    "response_format": "the request's response_format",
    "wo_eos": '"prefix": true on the last message',
}

# The effort level of `deepseek-recipe` for each named `reasoning_effort`.
_EFFORT_LEVELS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "high", "max": "max"}
# The effort header is a paragraph at the start of the prompt that tells the model how hard to think. The first release
# of V4 has no header for "high", and its header for "max" is the one that later releases use for "high".
_FIRST_RELEASE_EFFORT_LEVELS = {"low": "low", "high": "low", "max": "high"}
# V4.1's header states the effort as a number from 1 to 100. This is the number for the level "high".
_V41_HIGH_EFFORT = 75


class _ThinkingOptions(NamedTuple):
    is_enabled: bool
    effort: str | int
    drops_old_reasoning: bool  # This is DeepSeek's `drop_thinking`.


class DeepseekChatFormat:
    """The chat format of one release of DeepSeek V4 or V4.1."""

    def __init__(self, tokenizer: Tokenizer, is_v41: bool, is_first_release: bool) -> None:
        self.tool_format = DsmlToolFormat(tokenizer, is_v41)
        self.namespace_separator = "::" if is_v41 else "__"
        self._tokenizer = tokenizer
        self._is_v41 = is_v41
        self._is_first_release = is_first_release
        self._encoding = deepseek_recipe.DeepseekV41Encoding() if is_v41 else deepseek_recipe.DeepseekV4Encoding()

        # The passages about tools and about a response schema are rendered once, around an empty placeholder.
        self._plain_preamble = self._render_preamble(thinking_mode=False)
        empty_tool = deepseek_recipe.ToolDefinition("", parameters={})
        self._tools_preamble = self._render_preamble(thinking_mode=False, tools=[empty_tool])
        self._schema_preamble = self._render_preamble(thinking_mode=False, response_schema={})
        json_object_preamble = self._render_preamble(thinking_mode=False, response_format="json_object")
        self._json_object_passage = json_object_preamble[len(self._plain_preamble) :]

        # The format can be used only if the tokenizer has all the added tokens that an ordinary chat needs.
        pieces = [*self._tools_preamble, _EOS, _USER, _ASSISTANT]
        required_tokens = {piece for piece in pieces if isinstance(piece, AddedTokenText)}
        self.missing_tokens = sorted(token for token in required_tokens if token not in tokenizer.added_token_ids)

    @classmethod
    def from_config(cls, hf_config: Mapping[str, Any], tokenizer: Tokenizer) -> Self | None:
        """Returns the format for a model's config.json, or None if the model is neither DeepSeek V4 nor V4.1."""
        architecture = hf_config.get("architectures") or hf_config.get("model_type")
        family = str(architecture).lower().replace("_", "")
        if "deepseekv4" not in family:
            return None
        is_v41 = "deepseekv41" in family
        is_first_release = not is_v41 and _is_first_v4_release(hf_config, tokenizer.folder)
        return cls(tokenizer, is_v41=is_v41, is_first_release=is_first_release)

    def get_tool_format(self, chat: Chat) -> DsmlToolFormat:
        return self.tool_format

    def encode_chat(self, chat: Chat, max_tokens: int | None = None) -> tuple[str, list[int]]:
        """Returns the prompt's text and token ids, or refuses a prompt that is far longer than `max_tokens`.

        A message that spells an added token is encoded as plain text.
        """
        pieces = [
            piece if isinstance(piece, AddedTokenText) else replace_surrogates(piece) for piece in self._render(chat)
        ]
        text = "".join(pieces)
        self._tokenizer.refuse_oversized_text(text, max_tokens)
        return text, self._tokenizer.encode_pieces(pieces)

    def _render(self, chat: Chat) -> list[str]:
        thinking = self._parse_thinking_options(chat.template_kwargs)
        turns = self._build_turns(chat)
        last_turn = turns[-1]
        continues_final_message = chat.continue_final_message or last_turn.get("prefix") is True

        # Reasoning from before the last turn that asks for a reply is dropped, unless the conversation has tools.
        drops_old_reasoning = thinking.drops_old_reasoning and not chat.get_all_functions()
        keep_reasoning_after = self._find_last_asking_turn(turns) if drops_old_reasoning else 0

        pieces = self._render_first_turn(turns[0], thinking)
        for turn_idx, (previous_turn, turn) in enumerate(pairwise(turns), start=1):
            if turn["role"] == "assistant":
                pieces += self._render_assistant_turn(
                    turn,
                    previous_turn,
                    keeps_reasoning=thinking.is_enabled and turn_idx > keep_reasoning_after,
                    is_continued=continues_final_message and turn is last_turn,
                )
            else:
                pieces += [_ROLE_TOKENS[turn["role"]], *turn["pieces"]]

        if chat.add_generation_prompt and not continues_final_message:
            pieces += _render_reply_prefix(last_turn, thinking.is_enabled)
        return pieces

    def _parse_thinking_options(self, template_kwargs: Mapping[str, Any]) -> _ThinkingOptions:
        """Validates `chat_template_kwargs`, which have been through `normalize_thinking_kwargs`."""
        for name, value in template_kwargs.items():
            if name not in _TEMPLATE_KWARGS:
                allowed = ", ".join(_TEMPLATE_KWARGS)
                message = f"chat_template_kwargs has {name!r:.80}, but DeepSeek's format takes {allowed}"
                raise RequestError(message, "chat_template_kwargs")
            if name == "reasoning_effort":
                continue
            is_valid = value in ("chat", "thinking") if name == "thinking_mode" else isinstance(value, bool)
            if not is_valid:
                raise RequestError(f"chat_template_kwargs.{name}={value!r:.80} is invalid", "chat_template_kwargs")

        effort = template_kwargs.get("reasoning_effort", "high" if self._is_v41 else "low")
        is_named_effort = isinstance(effort, str) and effort in _EFFORT_LEVELS
        is_numeric_effort = self._is_v41 and type(effort) is int and 1 <= effort <= 100
        if not is_named_effort and not is_numeric_effort:
            allowed = ", ".join(["none", *_EFFORT_LEVELS])
            if self._is_v41:
                allowed += ", or 1 to 100"
            raise RequestError(f"reasoning_effort={effort!r:.80} is invalid: use {allowed}", "reasoning_effort")

        return _ThinkingOptions(
            is_enabled=template_kwargs.get("thinking", True),
            effort=effort,
            drops_old_reasoning=template_kwargs.get("drop_thinking", True),
        )

    def _build_turns(self, chat: Chat) -> list[Json]:
        """Groups the messages into turns. Consecutive user and tool messages form one user turn.

        A turn is a message with the further key `pieces`, which holds its content and the passages that follow it. The
        first turn is the system message. If there is none, it is an empty turn whose role is None.
        """
        # V4 has no form for tools that arrive late, so their definitions are written where they are found. That is
        # enough only if the start of the prompt has explained how to call a tool.
        has_listed_tools = bool(chat.get_functions())
        messages = chat.normalize_messages("\n\n", inline_added_tools=has_listed_tools and not self._is_v41)
        for message_idx, message in enumerate(messages):
            if message["role"] == "developer" and self._is_v41:
                message["role"] = "system"
            _check_message(message, f"messages[{message_idx}]")
            message["functions"] = chat.get_functions(message)

        system_messages = list(takewhile(lambda message: message["role"] == "system", messages))
        if self._is_v41:
            system_messages = system_messages[:1]  # Each further one has a system token of its own.
        first_turn = self._build_first_turn(system_messages, chat.get_functions())
        turns = [first_turn, *self._group_turns(messages[len(system_messages) :])]

        self._describe_added_tools(turns)
        if chat.response_schema is not None:
            first_turn["pieces"] += self._fill_passage(self._schema_preamble, "{}", to_json(chat.response_schema))
        elif chat.json_object:
            first_turn["pieces"] += self._json_object_passage
        return turns

    def _build_first_turn(self, system_messages: list[Json], listed_functions: list[Json]) -> Json:
        """Joins the system messages at the start of a chat, and lists the request's tools after them."""
        content = "\n\n".join(message["content"] for message in system_messages if message["content"])
        functions = listed_functions + _concatenate(system_messages, "functions")
        last_message = system_messages[-1] if system_messages else {"role": None}
        return last_message | {
            "pieces": [content, *self._render_tools_passage(functions)],
            "functions": functions,
            "added_functions": _concatenate(system_messages, "added_functions"),
        }

    def _group_turns(self, messages: list[Json]) -> list[Json]:
        """Returns the turns of the messages that follow the first turn."""
        for message in messages:
            message["pieces"] = [message["content"], *self._render_tools_passage(message["functions"])]
        if not self._is_v41:
            messages = _convert_system_messages(messages)

        turns = []
        call_order: dict[str, int] = {}  # This maps the ids of the latest tool calls to their positions.
        for is_user_turn, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
            group_messages = list(group)
            if is_user_turn:
                turns.append(_merge_user_turn(group_messages, call_order))
                continue
            turns += group_messages
            call_ids = [call.get("id") for message in group_messages for call in message.get("tool_calls", ())]
            if call_ids:
                call_order = {call_id: i for i, call_id in enumerate(call_ids) if isinstance(call_id, str)}
        return turns

    def _describe_added_tools(self, turns: list[Json]) -> None:
        """Appends the definitions of the tools that each turn brings. The first tools come with the instructions."""
        has_explained_calls = False
        for turn in turns:
            has_explained_calls = has_explained_calls or bool(turn["functions"])
            functions = turn.get("added_functions")
            if not functions:
                continue

            if self._is_v41 and turn["role"] != "system":
                turn["pieces"].append(_SYSTEM)
            if has_explained_calls:
                turn["pieces"] += [_UPDATED_TOOLS_HEADING, "\n".join(map(to_json, functions))]
            else:
                turn["pieces"] += self._render_tools_passage(functions)
            has_explained_calls = True

    def _find_last_asking_turn(self, turns: list[Json]) -> int:
        """Returns the index of the last turn that asks the assistant for a reply, or 0 if none does.

        The search stops where tools first arrive. All reasoning is kept from there on, and bringing back the reasoning
        that earlier prompts have dropped would lose the cached prefix.
        """
        # For V4.1, tool results continue the reply that called the tools.
        asking_roles = ("user", "system") if self._is_v41 else ("user", "developer", "tool")
        turns_without_tools = takewhile(lambda turn: not turn.get("added_functions"), turns)
        return max((i for i, turn in enumerate(turns_without_tools) if turn["role"] in asking_roles), default=0)

    def _render_first_turn(self, turn: Json, thinking: _ThinkingOptions) -> list[str]:
        """Renders the start of the prompt: the BOS token, any effort header, and the system message."""
        if thinking.is_enabled:
            preamble = self._render_thinking_preamble(thinking.effort)
        elif self._is_v41 and not turn["role"] and not any(turn["pieces"]):
            preamble = self._plain_preamble[:-1]  # Without a system turn, V4.1 has no system token either.
        else:
            preamble = self._plain_preamble
        return [*preamble, *turn["pieces"]]

    def _render_assistant_turn(
        self, turn: Json, previous_turn: Json, keeps_reasoning: bool, is_continued: bool
    ) -> list[str]:
        """Renders a past reply. With `is_continued`, the reply is left open so that the model continues it."""
        tool_calls = self.tool_format.render_calls(turn.get("tool_calls", ()))
        pieces = _render_reply_prefix(previous_turn, keeps_reasoning)
        if keeps_reasoning and "task" not in previous_turn:
            pieces.append(turn.get("reasoning") or "")
            is_still_reasoning = is_continued and not turn["content"] and not tool_calls
            if not is_still_reasoning:
                pieces.append(_THINK_END)

        pieces += [turn["content"], *tool_calls]
        if not is_continued:
            pieces.append(_EOS)
        return pieces

    def _render_thinking_preamble(self, effort: str | int) -> list[str]:
        """Renders the start of a prompt in thinking mode, including the header that states the effort."""
        if isinstance(effort, int):
            # `deepseek-recipe` knows only named levels, so the number is substituted into the header of one of them.
            *tokens, header = self._render_thinking_preamble("high")
            return [*tokens, header.replace(str(_V41_HIGH_EFFORT), str(effort))]

        level = _EFFORT_LEVELS[effort]
        if self._is_first_release:
            level = _FIRST_RELEASE_EFFORT_LEVELS[level]
        return self._render_preamble(reasoning_effort=level)

    def _render_tools_passage(self, functions: Sequence[Json]) -> list[str]:
        """Renders the instructions for calling tools, followed by the definitions of `functions`."""
        if not functions:
            return []
        placeholder = to_json({"name": "", "description": "", "parameters": {}})
        definitions = "\n".join(map(to_json, functions))
        return self._fill_passage(self._tools_preamble, placeholder, definitions)

    def _fill_passage(self, preamble: list[str], placeholder: str, text: str) -> list[str]:
        """Returns what `preamble` adds to the plain preamble, with `placeholder` replaced by `text`."""
        *pieces, last_piece = preamble[len(self._plain_preamble) :]
        return [*pieces, last_piece.replace(placeholder, text)]

    def _render_preamble(self, **options: Any) -> list[str]:
        """Returns what `deepseek-recipe` writes before the assistant's turn, given only an empty system message."""
        conversation = deepseek_recipe.Conversation([deepseek_recipe.SystemMessage("")], **options)
        rendered = self._encoding.render_conversation(conversation)
        text = rendered.prompt

        pieces = []
        offset = 0
        for start, end in rendered.special_ranges:
            pieces += [text[offset:start], AddedTokenText(text[start:end])]
            offset = end
        pieces = [piece for piece in pieces if piece]
        # The last two pieces are the assistant's token, and `<think>` or `</think>`.
        return pieces[:-2]


def _is_first_v4_release(hf_config: Mapping[str, Any], folder: Path) -> bool:
    """Returns whether a V4 checkpoint has the first release's table of reasoning efforts, and logs the choice.

    The encoder that comes with the checkpoint tells. It is only read as text, and never run.
    """
    path = folder / V4_ENCODER_FILE
    encoder_source = read_text(path) if path.is_file() else ""
    if "REASONING_EFFORT_PROMPTS" in encoder_source:
        is_first_release = False
        reason = f"{V4_ENCODER_FILE} has REASONING_EFFORT_PROMPTS"
    elif "REASONING_EFFORT_MAX" in encoder_source:
        is_first_release = True
        reason = f"{V4_ENCODER_FILE} has only REASONING_EFFORT_MAX"
    else:
        # Every later release has a DSpark drafter. So do the first release's -DSpark checkpoints, hence the guess.
        is_first_release = not hf_config.get("dspark_block_size")
        reason = f"a guess from dspark_block_size, as no {V4_ENCODER_FILE} names one"

    release = "the first release" if is_first_release else "0731 and later releases"
    logger.info("Reasoning effort: the table of %s of V4 (%s)", release, reason)
    return is_first_release


def _check_message(message: Json, label: str) -> None:
    """Refuses a role, a task or a key that the format does not support. `label` names the message in errors."""
    if message["role"] not in _ROLES:
        raise RequestError(f"{label} has the unknown role {message['role']!r:.80}", "messages")
    if "task" in message and message["task"] not in _TASKS:
        raise RequestError(f"{label}.task must be one of {', '.join(_TASKS)}", "messages")
    for key, alternative in _UNSUPPORTED_MESSAGE_KEYS.items():
        if message.get(key):
            raise RequestError(f"{label}.{key} is not supported: use {alternative}", "messages")


def _convert_system_messages(messages: list[Json]) -> list[Json]:
    """Turns later system messages into user text, since V4 has no system token. Empty ones are left out."""
    converted = []
    for message in messages:
        if message["role"] != "system":
            converted.append(message)
        elif any(message["pieces"]):
            converted.append(message | {"role": "user", "pieces": [REMINDER_START, *message["pieces"], REMINDER_END]})
        elif message.get("added_functions"):
            converted.append(message | {"role": "user", "pieces": []})
    return converted


def _merge_user_turn(messages: list[Json], call_order: dict[str, int]) -> Json:
    """Joins user and tool messages into one turn, whose role is "tool" if it holds only results.

    The tool results are sorted into the order of their calls, while the user's messages keep their positions.
    """
    results = [message for message in messages if message["role"] == "tool"]
    results.sort(key=lambda result: call_order.get(str(result.get("tool_call_id")), 0))
    wrapped_results = ([f"<tool_result>{result['content']}</tool_result>"] for result in results)

    pieces: list[str] = []
    for message in messages:
        message_pieces = next(wrapped_results) if message["role"] == "tool" else message["pieces"]
        if pieces and message_pieces:
            pieces.append("\n\n")
        pieces += message_pieces

    return messages[-1] | {
        "role": "tool" if len(results) == len(messages) else "user",
        "pieces": pieces,
        "functions": _concatenate(messages, "functions"),
        "added_functions": _concatenate(messages, "added_functions"),
    }


def _concatenate(messages: list[Json], key: str) -> list[Json]:
    return [item for message in messages for item in message.get(key, ())]


def _render_reply_prefix(previous_turn: Json, has_reasoning: bool) -> list[str]:
    """Returns the tokens between a turn and the model's reply to it.

    A task's token directly follows its message, except that the token of "action" follows the assistant's prefix.
    """
    assistant_prefix: list[str] = [_ASSISTANT, _THINK_START if has_reasoning else _THINK_END]
    if "task" not in previous_turn:
        return assistant_prefix

    task = previous_turn["task"]
    task_token = AddedTokenText(f"<｜{task}｜>")
    return [*assistant_prefix, task_token] if task == "action" else [task_token]
