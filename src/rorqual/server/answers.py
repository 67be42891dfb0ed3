"""What every route's reply has, and the replies of OpenAI's completions and chat completions."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from rorqual.engine.choice import Choice, Reply
from rorqual.engine.outputs import Logprob, ranked
from rorqual.engine.requests import Request
from rorqual.scheduler.messages import TokenLogprobs
from rorqual.server.bodies import GenerationBody
from rorqual.server.errors import ErrorResponse
from rorqual.server.protocol import ChatBody, OpenAiBody
from rorqual.text.chat import Json
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.replies import Part
from rorqual.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Answer(ABC):
    """Everything that one HTTP request gets back, whole or as events. A subclass words it for one route."""

    id_prefix: str
    keep_alive = b""  # what a stream may send while it has nothing to say
    terminator = b""

    def __init__(self, body: GenerationBody, requests: list[Request], model: str, tokenizer: Tokenizer | None) -> None:
        self.body = body
        self.requests = requests
        self._tokenizer = tokenizer
        self._id, self._created, self._model = new_id(self.id_prefix), int(time.time()), model
        self._started: set[Choice] = set()
        self._prompt_tokens = sum(len(request.prompt.token_ids) for request in requests)
        self._output_tokens = self._reasoning_tokens = 0  # of what has been worded

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def events(self, choice: Choice, new: Reply) -> list[Json]: ...

    @abstractmethod
    def last_events(self) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: ErrorResponse) -> list[Json]:
        """The events that end a stream in place of `last_events`."""

    def is_slow(self, choice: Choice) -> bool:
        """Whether this choice's next events take time in proportion to its prompt."""
        return False

    @property
    def _cached_tokens(self) -> int:
        return sum(request.choices[0].num_cached_tokens for request in self.requests)

    def _note(self, choice: Choice, reply: Reply) -> None:
        self._started.add(choice)
        self._output_tokens += len(reply.token_ids)
        self._reasoning_tokens += reply.reasoning_tokens

    def _spell(self, token: int) -> str:
        if self._tokenizer is None or not self._tokenizer.knows(token):
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # parts of characters must stay distinct, since they are keys of top_logprobs
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _position(self, at: TokenLogprobs) -> Json:
        top = [self._score(token, logprob) for token, logprob in zip(at.top_tokens, at.top_logprobs, strict=True)]
        return self._score(at.token, at.logprob) | {"top_logprobs": top}

    def _score(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token)) if self._tokenizer else None
        return {"token": self._spell(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}


class ChoicesAnswer(Answer):
    terminator = b"data: [DONE]\n\n"
    whole_object: str
    chunk_object: str
    body: OpenAiBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        pairs = [(request, choice) for request in self.requests for choice in request.choices]
        self._places = {choice: (index, request) for index, (request, choice) in enumerate(pairs)}
        self._with_ids = self.body.return_token_ids or self._tokenizer is None

    def whole(self) -> Json:
        choices = [self._choice(choice, choice.reply) for choice in self._places]
        return self._envelope(self.whole_object, choices, usage=True)

    def events(self, choice: Choice, new: Reply) -> list[Json]:
        options = self.body.stream_options
        usage = options.include_usage and options.continuous_usage_stats
        return [self._envelope(self.chunk_object, [self._choice(choice, new)], usage)]

    def last_events(self) -> list[Json]:
        return [self._envelope(self.chunk_object, [], usage=True)] if self.body.stream_options.include_usage else []

    def failure(self, error: ErrorResponse) -> list[Json]:
        return [error.openai]

    def is_slow(self, choice: Choice) -> bool:
        return choice not in self._started and (self.body.echo or self.body.prompt_logprobs is not None)

    @abstractmethod
    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        """The route's own keys of one entry of `choices`."""

    def _envelope(self, kind: str, choices: list[Json], usage: bool) -> Json:
        head = {"id": self._id, "created": self._created, "model": self._model, "object": kind}
        return head | {"choices": choices, "usage": self._usage() if usage else None}

    def _choice(self, choice: Choice, reply: Reply) -> Json:
        index, request = self._places[choice]
        first = choice not in self._started
        self._note(choice, reply)
        reason = "tool_calls" if reply.finish_reason == "stop" and choice.reply.has_calls else reply.finish_reason
        entry = {"index": index, **self._content(request, choice, reply, first)}
        entry |= {"finish_reason": reason, "stop_reason": reply.stop_reason}
        return entry | ({"token_ids": reply.token_ids} if self._with_ids else {})

    def _about_prompt(self, request: Request) -> Json:
        """vLLM's additions."""
        about: Json = {"prompt_token_ids": request.prompt.token_ids} if self.body.return_token_ids else {}
        if self.body.prompt_logprobs is not None:
            about["prompt_logprobs"] = [None, *map(self._ranked, request.prompt_logprobs or ())]
        return about

    def _ranked(self, position: TokenLogprobs) -> dict[int, Logprob]:
        entries = ranked(position, self._tokenizer)
        for entry in entries.values():
            entry.logprob = max(entry.logprob, _LEAST_LOGPROB)
        return entries

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _spell(self, token: int) -> str:
        return f"token_id:{token}" if self.body.return_tokens_as_token_ids else super()._spell(token)


class CompletionAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._echoed: dict[Choice, int] = {}  # characters

    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        echo = ""
        offsets: list[int] = []
        positions: list[TokenLogprobs | None] = []
        if first and self.body.echo:
            echo, offsets = self._echo(request)
            positions = [None, *(request.prompt_logprobs or ())]
            self._echoed[choice] = len(echo)
        content: Json = {"text": echo + reply.text, "logprobs": None}
        if request.params.logprobs is not None:
            tokens = (request.prompt.token_ids if positions else []) + reply.token_ids
            positions += reply.logprobs
            content["logprobs"] = {
                "tokens": [self._spell(token) for token in tokens],
                "token_logprobs": [at and max(at.logprob, _LEAST_LOGPROB) for at in positions],
                "top_logprobs": [at and self._top(at) for at in positions],
                "text_offset": offsets + [self._echoed.get(choice, 0) + offset for offset in reply.offsets],
            }
        return content | (self._about_prompt(request) if first else {})

    def _top(self, position: TokenLogprobs) -> dict[str, float]:
        scores = [*zip(position.top_tokens, position.top_logprobs, strict=True), (position.token, position.logprob)]
        return {self._spell(token): max(logprob, _LEAST_LOGPROB) for token, logprob in scores}

    def _echo(self, request: Request) -> tuple[str, list[int]]:
        """The prompt's text, and where each token starts in it."""
        prompt = request.prompt
        if self._tokenizer is None:
            return "", [0] * len(prompt.token_ids)
        detokenizer, decoded, offsets = Detokenizer(self._tokenizer, [], skip_special_tokens=False), "", []
        for token in prompt.token_ids:
            offsets.append(len(decoded))
            decoded += detokenizer.push(token)
        if prompt.text is None:
            return decoded + detokenizer.flush(), offsets
        added = max(0, decoded.find(prompt.text))  # such as a start token, which the caller did not write
        return prompt.text, [max(0, offset - added) for offset in offsets]


class ChatAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls = dict.fromkeys(self._places, 0)  # that have begun
        self._in_content = {choice: not (choice.parser and choice.parser.thinking) for choice in self._places}

    def _envelope(self, kind: str, choices: list[Json], usage: bool) -> Json:
        envelope = super()._envelope(kind, choices, usage)
        for entry in choices:  # a chat has one prompt, so what is said of it stands outside the choices
            envelope |= entry.pop("prompt", {})
        return envelope

    def _usage(self) -> Json:
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}

    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        text = (self._echo() if first else "") + reply.text
        message: Json = {"role": "assistant"} if first else {}
        reasoning = "".join(part.text for part in reply.parts if part.kind == "reasoning")
        if reply.parts:
            self._in_content[choice] = reply.parts[-1].kind == "content"
        if text or self._in_content[choice]:  # clients take even empty content for the end of the reasoning
            message["content"] = text
        if reasoning and self.body.include_reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := self._tool_calls(choice, reply.parts):
            message["tool_calls"] = calls
        if not self.body.stream:
            nothing = dict.fromkeys(["reasoning", "reasoning_content", "refusal"])
            message = {"content": None if reasoning or calls else ""} | nothing | message
        logprobs = {"content": [self._position(at) for at in reply.logprobs]} if self.body.logprobs else None
        content: Json = {"delta" if self.body.stream else "message": message, "logprobs": logprobs}
        return content | ({"prompt": self._about_prompt(request)} if first and len(self._started) == 1 else {})

    def _tool_calls(self, choice: Choice, parts: list[Part]) -> list[Json]:
        """A stream gets what is new of each. A whole message gets those that are finished."""
        calls: list[Json] = []
        for kind, text in parts:
            if kind == "name":
                self._calls[choice] += 1
                calls.append({"id": new_id("call_"), "type": "function", "function": {"name": text, "arguments": ""}})
            elif kind == "arguments":
                calls = calls or [{"function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        if self.body.stream:
            return [{"index": index} | call for index, call in enumerate(calls, self._calls[choice] - len(calls))]
        return calls[: parts.count(Part("end"))]

    def _echo(self) -> str:
        last = self.body.messages[-1]
        if not (self.body.echo and last.role == "assistant" and last.content):
            return ""
        return last.content if isinstance(last.content, str) else "\n".join(part.text for part in last.content)
