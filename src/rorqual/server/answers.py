"""Replies in the shapes of OpenAI's API, whole and as chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from rorqual.engine.choice import Choice, Reply
from rorqual.engine.outputs import Logprob, ranked
from rorqual.engine.requests import Request
from rorqual.scheduler.messages import TokenLogprobs
from rorqual.server.protocol import ChatBody, GenerationBody
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class Answer(ABC):
    """Everything that one HTTP request gets back. A subclass words it for one route."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody, requests: list[Request], model: str, tokenizer: Tokenizer | None) -> None:
        self.body = body
        self.requests = requests
        self._tokenizer = tokenizer
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        pairs = [(request, choice) for request in requests for choice in request.choices]
        self._places = {choice: (index, request) for index, (request, choice) in enumerate(pairs)}
        self._started: set[Choice] = set()
        self._completion_tokens = 0
        self._with_ids = body.return_token_ids or tokenizer is None

    def whole(self) -> Json:
        choices = [self._choice(choice, choice.reply) for choice in self._places]
        return self._envelope(self.whole_object, choices, usage=True)

    def chunk(self, choice: Choice, new: Reply) -> Json:
        options = self.body.stream_options
        usage = options.include_usage and options.continuous_usage_stats
        return self._envelope(self.chunk_object, [self._choice(choice, new)], usage)

    def usage_chunk(self) -> Json:
        return self._envelope(self.chunk_object, [], usage=True)

    def is_slow(self, choice: Choice) -> bool:
        """Whether this choice's next chunk takes time in proportion to its prompt."""
        return choice not in self._started and (self.body.echo or choice.prompt_logprobs is not None)

    @abstractmethod
    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        """The route's own keys of one entry of `choices`."""

    def _envelope(self, kind: str, choices: list[Json], usage: bool) -> Json:
        return self._head | {"object": kind, "choices": choices, "usage": self._usage() if usage else None}

    def _choice(self, choice: Choice, reply: Reply) -> Json:
        index, request = self._places[choice]
        first = choice not in self._started
        self._started.add(choice)
        self._completion_tokens += len(reply.token_ids)
        entry = {"index": index, **self._content(request, choice, reply, first)}
        entry |= {"finish_reason": reply.finish_reason, "stop_reason": reply.stop_reason}
        return entry | ({"token_ids": reply.token_ids} if self._with_ids else {})

    def _about_prompt(self, choice: Choice) -> Json:
        """vLLM's additions."""
        about: Json = {"prompt_token_ids": choice.sequence.prompt} if self.body.return_token_ids else {}
        if self.body.prompt_logprobs is not None:
            about["prompt_logprobs"] = [None, *map(self._ranked, choice.prompt_logprobs or ())]
        return about

    def _ranked(self, position: TokenLogprobs) -> dict[int, Logprob]:
        entries = ranked(position, self._tokenizer)
        for entry in entries.values():
            entry.logprob = max(entry.logprob, _LEAST_LOGPROB)
        return entries

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt.token_ids) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(r.choices[0].num_cached_tokens for r in self.requests)},
        }

    def _spell(self, token: int) -> str:
        if self._tokenizer is None or self.body.return_tokens_as_token_ids or not self._tokenizer.knows(token):
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # parts of characters must stay distinct, since they are keys of top_logprobs
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._echoed: dict[Choice, int] = {}  # characters

    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        echo = ""
        offsets: list[int] = []
        positions: list[TokenLogprobs | None] = []
        if first and self.body.echo:
            echo, offsets = self._echo(request)
            positions = [None, *(choice.prompt_logprobs or ())]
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
        return content | (self._about_prompt(choice) if first else {})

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


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def _envelope(self, kind: str, choices: list[Json], usage: bool) -> Json:
        envelope = super()._envelope(kind, choices, usage)
        for entry in choices:  # a chat has one prompt, so what is said of it stands outside the choices
            envelope |= entry.pop("prompt", {})
        return envelope

    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        message = {"role": "assistant", "content": self._echo() + reply.text} if first else {"content": reply.text}
        logprobs = {"content": [self._position(at) for at in reply.logprobs]} if self.body.logprobs else None
        content: Json = {"delta" if self.body.stream else "message": message, "logprobs": logprobs}
        return content | ({"prompt": self._about_prompt(choice)} if first and len(self._started) == 1 else {})

    def _echo(self) -> str:
        last = self.body.messages[-1]
        if not (self.body.echo and last.role == "assistant" and last.content):
            return ""
        return last.content if isinstance(last.content, str) else "\n".join(part.text for part in last.content)

    def _position(self, at: TokenLogprobs) -> Json:
        top = [self._score(token, logprob) for token, logprob in zip(at.top_tokens, at.top_logprobs, strict=True)]
        return self._score(at.token, at.logprob) | {"top_logprobs": top}

    def _score(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token)) if self._tokenizer else None
        return {"token": self._spell(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}
