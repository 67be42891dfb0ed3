"""The prompts of DeepSeek V4 and V4.1, as the releases' own encoders write them.

`deepseek-recipe` words the fixed passages. The turns are laid out here, because it follows the hosted API instead: it
moves later system messages, rewrites tools, and spells some past calls differently.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any, Self

import deepseek_recipe as recipe

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import Chat, Json, to_json
from rorqual.text.tokenizer import AddedTokenText, Tokenizer
from rorqual.text.tools.dsml import DsmlToolFormat

_EOS, _THINK, _THOUGHT = AddedTokenText("<｜end▁of▁sentence｜>"), AddedTokenText("<think>"), AddedTokenText("</think>")
_SYSTEM, _USER, _ASSISTANT = (
    AddedTokenText("<｜System｜>"),
    AddedTokenText("<｜User｜>"),
    AddedTokenText("<｜Assistant｜>"),
)
_REMINDER = AddedTokenText("<｜latest_reminder｜>")
_TASKS = "action", "query", "authority", "domain", "title", "read_url"
_VARIABLES = "thinking", "enable_thinking", "thinking_mode", "reasoning_effort", "drop_thinking"
# Keys of a message that the releases' encoders read, and what does their work here.
_REPLACED = {"response_format": "the request's response_format", "wo_eos": '"prefix": true on the last message'}
_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "high", "max": "max"}
_FIRST_RELEASE = {"low": "low", "high": "low", "max": "high"}  # the recipe's names for that release's headers


class DeepseekChatFormat:
    def __init__(self, tokenizer: Tokenizer, is_v41: bool, is_first_release: bool) -> None:
        self.tool_format = DsmlToolFormat(tokenizer, is_v41)
        self._tokenizer, self._v41, self._first_release = tokenizer, is_v41, is_first_release
        self._encoding = recipe.DeepseekV41Encoding() if is_v41 else recipe.DeepseekV4Encoding()
        self._start = self._wording(thinking_mode=False)
        self._tools = self._wording(thinking_mode=False, tools=[recipe.ToolDefinition("", parameters={})])
        self._schema = self._wording(thinking_mode=False, response_schema={})
        needed = [*self._tools, _EOS, _USER, _ASSISTANT]
        self.missing_tokens = sorted(
            {it for it in needed if isinstance(it, AddedTokenText) and it not in tokenizer.added_token_ids}
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any], tokenizer: Tokenizer) -> Self | None:
        """The format that a `config.json` calls for, if it is DeepSeek's."""
        family = str(config.get("architectures") or config.get("model_type")).lower().replace("_", "")
        if "deepseekv4" not in family:
            return None
        v41 = "deepseekv41" in family
        return cls(tokenizer, v41, is_first_release=not v41 and not config.get("dspark_block_size"))

    def encode_chat(self, chat: Chat, max_tokens: int | None = None) -> tuple[str, list[int]]:
        """The prompt's text and tokens. A marker that a message quotes stays text."""
        pieces = self._render(chat)
        text = "".join(pieces)
        self._tokenizer.refuse_oversized_text(text, max_tokens)
        return text, self._tokenizer.encode_pieces(pieces)

    def _render(self, chat: Chat) -> list[str]:
        thinking, effort, drops = self._settings(chat.template_kwargs)
        turns = self._turns(chat)
        last = turns[-1]
        goes_on = chat.continue_final_message or last.get("prefix") is True
        pieces = self._header(effort) if thinking else self._start[:]
        if not thinking and self._v41 and not (turns[0]["role"] or turns[0]["passages"]):
            pieces.pop()  # without a system turn there is no system marker
        pieces += [turns[0]["content"], *turns[0]["passages"]]

        asking = {"user", "developer", "system"} if self._v41 else {"user", "developer"}
        last_question = max((n for n, turn in enumerate(turns) if turn["role"] in asking), default=0)
        kept_from = last_question if drops and not chat.get_all_functions() else 0
        for n, (before, turn) in enumerate(pairwise(turns), 1):
            if turn["role"] != "assistant":
                markers = {"system": [_SYSTEM] * self._v41, "latest_reminder": [_REMINDER]}.get(turn["role"], [_USER])
                pieces += [*markers, turn["content"], *turn.get("passages", ())]
                continue
            keeps, calls = thinking and n > kept_from, self.tool_format.render_calls(turn.get("tool_calls", ()))
            pieces += self._opener(before, keeps)
            if keeps and "task" not in before:
                still_thinking = goes_on and turn is last and not turn["content"] and not calls
                pieces += [turn.get("reasoning") or "", *([] if still_thinking else [_THOUGHT])]
            pieces += [turn["content"], *calls, *([] if goes_on and turn is last else [_EOS])]
        return pieces + (self._opener(last, thinking) if chat.add_generation_prompt and not goes_on else [])

    def _settings(self, variables: Mapping[str, Any]) -> tuple[bool, Any, bool]:
        for name, value in variables.items():
            if name not in _VARIABLES:
                message = f"chat_template_kwargs has {name!r:.80}, but DeepSeek's format takes {', '.join(_VARIABLES)}"
                raise RequestError(message, "chat_template_kwargs")
            valid = value in ("chat", "thinking") if name == "thinking_mode" else isinstance(value, bool)
            if not valid and name != "reasoning_effort":
                raise RequestError(f"chat_template_kwargs.{name}={value!r:.80} is invalid", "chat_template_kwargs")
        effort = variables.get("reasoning_effort", "high" if self._v41 else "low")
        numbered = self._v41 and type(effort) is int and 1 <= effort <= 100
        if not numbered and effort not in list(_EFFORTS):
            allowed = ", ".join(["none", *_EFFORTS]) + ", or 1 to 100" * self._v41
            raise RequestError(f"reasoning_effort={effort!r:.80} is invalid: use {allowed}", "reasoning_effort")
        return variables.get("thinking", True), effort, variables.get("drop_thinking", True)

    def _turns(self, chat: Chat) -> list[Json]:
        """The first is the system's, or stands in for it. Adjacent user and tool messages are one turn."""
        messages = chat.normalize_messages("\n\n")
        for n, message in enumerate(messages):
            if message["role"] == "developer" and self._v41:
                message["role"] = "system"
            if message["role"] not in ("system", "developer", "user", "assistant", "tool", "latest_reminder"):
                raise RequestError(f"messages[{n}] has the unknown role {message['role']!r:.80}", "messages")
            if message.get("task", "action") not in _TASKS:
                raise RequestError(f"messages[{n}].task must be one of {', '.join(_TASKS)}", "messages")
            for key in filter(message.get, _REPLACED):
                raise RequestError(f"messages[{n}].{key} is not supported: use {_REPLACED[key]}", "messages")
            message["passages"] = self._about_tools(chat.get_functions(message))
        system: Json = messages.pop(0) if messages[0]["role"] == "system" else {"role": None, "content": ""}
        system["passages"] = self._about_tools(chat.get_functions() + chat.get_functions(system))
        if chat.response_schema is not None:
            system["passages"] += self._fill(self._schema, "{}", to_json(chat.response_schema))

        turns = [system]
        places: dict[str, int] = {}  # of the latest calls, by id
        for from_user, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
            run = list(group)
            turns += [_user_turn(run, places)] if from_user else run
            if ids := [call.get("id") for turn in run for call in turn.get("tool_calls", ())]:
                places = {id: place for place, id in enumerate(ids) if isinstance(id, str)}
        return turns

    def _opener(self, before: Json, thinking: bool) -> list[str]:
        """A task asks for a label. Only `action` asks the assistant for it."""
        task: list[str] = [AddedTokenText(f"<｜{before['task']}｜>")] if "task" in before else []
        if before.get("task", "action") != "action":
            return task
        return [_ASSISTANT, _THINK if thinking else _THOUGHT, *task]

    def _header(self, effort: str | int) -> list[str]:
        if isinstance(effort, int):  # the recipe knows only names
            *markers, sentence = self._header("high")
            return [*markers, sentence.replace("75", str(effort))]
        level = _EFFORTS[effort]
        return self._wording(reasoning_effort=_FIRST_RELEASE[level] if self._first_release else level)

    def _about_tools(self, functions: Sequence[Json]) -> list[str]:
        example = to_json({"name": "", "description": "", "parameters": {}})
        return self._fill(self._tools, example, "\n".join(map(to_json, functions))) if functions else []

    def _fill(self, passage: list[str], example: str, actual: str) -> list[str]:
        *pieces, end = passage[len(self._start) :]
        return [*pieces, end.replace(example, actual)]

    def _wording(self, **settings: Any) -> list[str]:
        """What the recipe writes before the assistant's marker, if the only message is an empty system message."""
        rendered = self._encoding.render_conversation(recipe.Conversation([recipe.SystemMessage("")], **settings))
        text, pieces, done = rendered.prompt, [], 0
        for start, end in rendered.special_ranges:
            pieces += [text[done:start], AddedTokenText(text[start:end])]
            done = end
        return [piece for piece in pieces if piece][:-2]


def _user_turn(messages: list[Json], places: dict[str, int]) -> Json:
    """Results take each other's places, so that they come in the order of their calls."""
    results = [message for message in messages if message["role"] == "tool"]
    results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))
    wrapped = (f"<tool_result>{result['content']}</tool_result>" for result in results)
    parts = [next(wrapped) if message["role"] == "tool" else message["content"] for message in messages]
    return messages[-1] | {"role": "user", "content": "\n\n".join(parts)}
