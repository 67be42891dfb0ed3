"""What every route's reply has, and the replies of OpenAI's completions and chat completions."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import Choice, Reply
from rorqual.frontend.outputs import Logprob, ranked
from rorqual.scheduler.messages import TokenLogprobs
from rorqual.server.api.base import _LEAST_LOGPROB, Answer, new_id
from rorqual.server.api.openai.request import ChatBody, OpenAiBody
from rorqual.server.http.encoding import array, encode, encode_items, encode_once
from rorqual.server.http.errors import ErrorResponse
from rorqual.text.chat.conversation import Json
from rorqual.text.chat.output_parser import Part, merge_parts
from rorqual.text.detokenizer import Detokenizer


class ChoicesAnswer(Answer):
    terminator = b"data: [DONE]\n\n"
    whole_object: str
    chunk_object: str
    body: OpenAiBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        pairs = [(request, choice) for request in self.requests for choice in request.choices]
        self._places = {choice: (index, request) for index, (request, choice) in enumerate(pairs)}
        self._cached_total = 0  # of the prompts that have begun; summing them for each chunk would cost too much
        self._with_ids = self.body.return_token_ids or self._tokenizer is None
        self._repeats_prompt = self.body.echo or self.body.return_token_ids or self.body.prompt_logprobs is not None
        self._usage_in_chunks = (
            self.body.stream_options.include_usage and self.body.stream_options.continuous_usage_stats
        )

    def whole(self) -> Iterator[bytes]:
        """Each choice may repeat the prompt and its scores, so only one is held at a time."""
        head = {"id": self._id, "created": self._created, "model": self._model, "object": self.whole_object}
        yield encode(head).removesuffix(b"}") + b',"choices":['
        for index, choice in enumerate(self._places):
            if index:
                yield b","
            yield encode(self._choice(choice, choice.reply))
        yield b"]," + encode({"usage": self._usage()} | self._beside_choices()).removeprefix(b"{")

    def events(self, choice: Choice, new: Reply) -> list[Json]:
        if self._started:
            return [self._chunk([self._choice(choice, new)], self._usage_in_chunks)]
        chunks = [self._chunk([entry], self._usage_in_chunks) for entry in self._announcements()]
        chunks.append(self._chunk([self._choice(choice, new)], self._usage_in_chunks))
        chunks[0] |= self._beside_choices()
        return chunks

    def last_events(self) -> list[Json]:
        return [self._chunk([], usage=True)] if self.body.stream_options.include_usage else []

    def failure(self, error: ErrorResponse) -> list[Json]:
        return [error.openai]

    def is_slow(self, choice: Choice) -> bool:
        return self._repeats_prompt and choice not in self._started

    @abstractmethod
    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        """The route's own keys of one entry of `choices`."""

    def _announcements(self) -> list[Json]:
        """The entries of `choices` that open a stream, before any token."""
        return []

    def _beside_choices(self) -> Json:
        """The route's own keys of the whole answer, or of the first chunk."""
        return {}

    def _chunk(self, choices: list[Json], usage: bool) -> Json:
        return {
            "id": self._id,
            "created": self._created,
            "model": self._model,
            "object": self.chunk_object,
            "choices": choices,
            "usage": self._usage() if usage else None,
        }

    def _choice(self, choice: Choice, reply: Reply) -> Json:
        index, request = self._places[choice]
        first = choice not in self._started
        if first and choice is request.choices[0]:
            self._cached_total += choice.num_cached_tokens
        self._note(choice, reply)
        reason = "tool_calls" if reply.finish_reason == "stop" and choice.reply.has_calls else reply.finish_reason
        content = self._content(request, choice, reply, first)
        entry = {"index": index, **content, "finish_reason": reason, "stop_reason": reply.stop_reason}
        if self._with_ids:
            entry["token_ids"] = reply.token_ids
        return entry

    def _about_prompt(self, request: Request) -> Json:
        """vLLM's additions, already encoded."""
        about: Json = {}
        if self.body.return_token_ids:
            about["prompt_token_ids"] = encode_once(request.prompt.token_ids)
        if self.body.prompt_logprobs is not None:
            about["prompt_logprobs"] = array(b"null", encode_items(map(self._ranked, request.prompt_logprobs or ())))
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
            "prompt_tokens_details": {"cached_tokens": self._cached_total},
        }

    def _spell(self, token: int) -> str:
        return f"token_id:{token}" if self.body.return_tokens_as_token_ids else super()._spell(token)


@dataclass
class _Opening:
    """What every choice of one prompt begins with. It is computed and encoded once."""

    about_prompt: Json
    echo: str = ""
    logprobs: dict[str, bytes] = field(default_factory=dict)  # the echoed items of each list in `logprobs`


class CompletionAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._openings: dict[Choice, _Opening] = {}  # by each prompt's first choice

    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        if request.choices[0] not in self._openings:
            self._openings[request.choices[0]] = self._opening(request)
        opening = self._openings[request.choices[0]]
        content: Json = {"text": opening.echo + reply.text if first else reply.text, "logprobs": None}
        if request.params.logprobs is not None:
            offsets = [len(opening.echo) + offset for offset in reply.offsets]
            own = self._logprobs(reply.token_ids, reply.logprobs, offsets)
            echoed = opening.logprobs if first else {}
            content["logprobs"] = {name: array(echoed.get(name, b""), items) for name, items in own.items()}
        return content | opening.about_prompt if first else content

    def _opening(self, request: Request) -> _Opening:
        opening, prompt = _Opening(self._about_prompt(request)), request.prompt
        if self.body.echo and request.params.logprobs is not None:
            opening.echo, offsets = self._echo(request)
            opening.logprobs = self._logprobs(prompt.token_ids, [None, *(request.prompt_logprobs or ())], offsets)
        elif self.body.echo:
            opening.echo = self._echo(request)[0] if prompt.text is None else prompt.text
        return opening

    def _logprobs(
        self, tokens: list[int], positions: Sequence[TokenLogprobs | None], offsets: list[int]
    ) -> dict[str, bytes]:
        return {
            "tokens": encode_items(map(self._spell, tokens)),
            "token_logprobs": encode_items(at and max(at.logprob, _LEAST_LOGPROB) for at in positions),
            "top_logprobs": encode_items(at and self._top(at) for at in positions),
            "text_offset": encode_items(offsets),
        }

    def _top(self, position: TokenLogprobs) -> dict[str, float]:
        scores = [*zip(position.top_tokens, position.top_logprobs, strict=True), (position.token, position.logprob)]
        return {self._spell(token): max(logprob, _LEAST_LOGPROB) for token, logprob in scores}

    def _echo(self, request: Request) -> tuple[str, list[int]]:
        """The prompt's text, and where each token starts in it."""
        prompt = request.prompt
        if self._tokenizer is None:
            return "", [0] * len(prompt.token_ids)
        detokenizer = Detokenizer(self._tokenizer, [], skip_special_tokens=False)
        pieces = [detokenizer.push(token) for token in prompt.token_ids]
        offsets = list(accumulate(map(len, pieces[:-1]), initial=0))
        decoded = "".join(pieces)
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
        self._announces = self.body.stream and self.body.n > 1

    def _announcements(self) -> list[Json]:
        """OpenAI's client needs several choices to begin in order, and counts the logprobs that begin one twice."""
        entry: Json = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None, "stop_reason": None}
        if self._with_ids:
            entry["token_ids"] = []
        return [{"index": index} | entry for index in range(self.body.n)] if self._announces else []

    def _beside_choices(self) -> Json:
        """A chat has one prompt, so what is said of it stands outside the choices."""
        return self._about_prompt(self.requests[0])

    def _usage(self) -> Json:
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}

    def _content(self, request: Request, choice: Choice, reply: Reply, first: bool) -> Json:
        text = self._echo + reply.text if first else reply.text
        message: Json = {"role": "assistant"} if first and not self._announces else {}
        reasoning = "".join([piece for kind, piece in reply.parts if kind == "reasoning"])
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
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _tool_calls(self, choice: Choice, parts: list[Part]) -> list[Json]:
        """A stream gets what is new of each. A whole message gets those that are finished."""
        calls: list[Json] = []
        for kind, text in merge_parts(parts):
            if kind == "name":
                self._calls[choice] += 1
                calls.append({"id": new_id("call_"), "type": "function", "function": {"name": text, "arguments": ""}})
            elif kind == "arguments":
                calls = calls or [{"function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        if not calls:
            return calls
        if self.body.stream:
            return [{"index": index} | call for index, call in enumerate(calls, self._calls[choice] - len(calls))]
        return calls[: parts.count(Part("end"))]

    @cached_property
    def _echo(self) -> str:
        last = self.body.messages[-1]
        if not (self.body.echo and last.role == "assistant" and last.content):
            return ""
        return last.content if isinstance(last.content, str) else "\n".join(part.text for part in last.content)
