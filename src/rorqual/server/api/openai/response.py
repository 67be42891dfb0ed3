"""What every route's reply has, and the replies of OpenAI's completions and chat completions."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor
from rorqual.frontend.outputs import Logprob, build_logprob_dict
from rorqual.scheduler.messages import TokenLogprobs
from rorqual.server.api.base.response import MIN_LOGPROB, ResponseBuilder, random_id
from rorqual.server.api.openai.request import ChatCompletionRequest, OpenAIGenerationRequest
from rorqual.server.http.encoding import encode_array_items, encode_json, encode_raw, join_array
from rorqual.server.http.errors import ErrorResponse
from rorqual.text.chat.conversation import Json
from rorqual.text.chat.output_parser import OutputPart, merge_parts
from rorqual.text.detokenizer import Detokenizer


class OpenAIResponseBuilder(ResponseBuilder):
    stream_terminator = b"data: [DONE]\n\n"
    response_object: str
    chunk_object: str
    api_request: OpenAIGenerationRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        pairs = [(request, choice) for request in self.engine_requests for choice in request.choices]
        self._index_and_request = {choice: (index, request) for index, (request, choice) in enumerate(pairs)}
        self._total_cached_tokens = 0  # of the prompts that have begun; summing them for each chunk would cost too much
        self._returns_token_ids = self.api_request.return_token_ids or self._tokenizer is None
        self._returns_prompt = (
            self.api_request.echo or self.api_request.return_token_ids or self.api_request.prompt_logprobs is not None
        )
        self._has_continuous_usage = (
            self.api_request.stream_options.include_usage and self.api_request.stream_options.continuous_usage_stats
        )

    def encode_full_response(self) -> Iterator[bytes]:
        """Each choice may repeat the prompt and its scores, so only one is held at a time."""
        head = {"id": self._id, "created": self._created, "model": self._model_name, "object": self.response_object}
        yield encode_json(head).removesuffix(b"}") + b',"choices":['
        for index, choice in enumerate(self._index_and_request):
            if index:
                yield b","
            yield encode_json(self._build_choice(choice, choice.output))
        yield b"]," + encode_json({"usage": self._build_usage()} | self._build_top_level_fields()).removeprefix(b"{")

    def build_events(self, choice: OutputProcessor, new: ChoiceOutput) -> list[Json]:
        if self._started_choices:
            return [self._build_chunk([self._build_choice(choice, new)], self._has_continuous_usage)]
        chunks = [self._build_chunk([entry], self._has_continuous_usage) for entry in self._build_opening_choices()]
        chunks.append(self._build_chunk([self._build_choice(choice, new)], self._has_continuous_usage))
        chunks[0] |= self._build_top_level_fields()
        return chunks

    def build_final_events(self) -> list[Json]:
        return [self._build_chunk([], usage=True)] if self.api_request.stream_options.include_usage else []

    def build_error_events(self, error: ErrorResponse) -> list[Json]:
        return [error.openai_body]

    def needs_thread(self, choice: OutputProcessor) -> bool:
        return self._returns_prompt and choice not in self._started_choices

    @abstractmethod
    def _build_choice_fields(self, request: Request, choice: OutputProcessor, reply: ChoiceOutput, first: bool) -> Json:
        """The route's own keys of one entry of `choices`."""

    def _build_opening_choices(self) -> list[Json]:
        """The entries of `choices` that open a stream, before any token."""
        return []

    def _build_top_level_fields(self) -> Json:
        """The route's own keys of the whole answer, or of the first chunk."""
        return {}

    def _build_chunk(self, choices: list[Json], usage: bool) -> Json:
        return {
            "id": self._id,
            "created": self._created,
            "model": self._model_name,
            "object": self.chunk_object,
            "choices": choices,
            "usage": self._build_usage() if usage else None,
        }

    def _build_choice(self, choice: OutputProcessor, reply: ChoiceOutput) -> Json:
        index, request = self._index_and_request[choice]
        first = choice not in self._started_choices
        if first and choice is request.choices[0]:
            self._total_cached_tokens += choice.num_cached_tokens
        self._record_output(choice, reply)
        reason = "tool_calls" if reply.finish_reason == "stop" and choice.output.has_tool_calls else reply.finish_reason
        content = self._build_choice_fields(request, choice, reply, first)
        entry = {"index": index, **content, "finish_reason": reason, "stop_reason": reply.stop_reason}
        if self._returns_token_ids:
            entry["token_ids"] = reply.token_ids
        return entry

    def _build_prompt_fields(self, request: Request) -> Json:
        """vLLM's additions, already encoded."""
        about: Json = {}
        if self.api_request.return_token_ids:
            about["prompt_token_ids"] = encode_raw(request.prompt.token_ids)
        if self.api_request.prompt_logprobs is not None:
            about["prompt_logprobs"] = join_array(
                b"null", encode_array_items(map(self._rank_logprobs, request.prompt_logprobs or ()))
            )
        return about

    def _rank_logprobs(self, position: TokenLogprobs) -> dict[int, Logprob]:
        entries = build_logprob_dict(position, self._tokenizer)
        for entry in entries.values():
            entry.logprob = max(entry.logprob, MIN_LOGPROB)
        return entries

    def _build_usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._total_cached_tokens},
        }

    def _token_text(self, token: int) -> str:
        return f"token_id:{token}" if self.api_request.return_tokens_as_token_ids else super()._token_text(token)


@dataclass
class _PromptEcho:
    """What every choice of one prompt begins with. It is computed and encoded once."""

    prompt_fields: Json
    text: str = ""
    logprobs: dict[str, bytes] = field(default_factory=dict)  # the echoed items of each list in `logprobs`


class CompletionResponseBuilder(OpenAIResponseBuilder):
    id_prefix, response_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._echoes: dict[OutputProcessor, _PromptEcho] = {}  # by each prompt's first choice

    def _build_choice_fields(self, request: Request, choice: OutputProcessor, reply: ChoiceOutput, first: bool) -> Json:
        if request.choices[0] not in self._echoes:
            self._echoes[request.choices[0]] = self._build_echo(request)
        opening = self._echoes[request.choices[0]]
        content: Json = {"text": opening.text + reply.text if first else reply.text, "logprobs": None}
        if request.params.logprobs is not None:
            offsets = [len(opening.text) + offset for offset in reply.text_offsets]
            own = self._encode_logprob_lists(reply.token_ids, reply.logprobs, offsets)
            echoed = opening.logprobs if first else {}
            content["logprobs"] = {name: join_array(echoed.get(name, b""), items) for name, items in own.items()}
        return content | opening.prompt_fields if first else content

    def _build_echo(self, request: Request) -> _PromptEcho:
        opening, prompt = _PromptEcho(self._build_prompt_fields(request)), request.prompt
        if self.api_request.echo and request.params.logprobs is not None:
            opening.text, offsets = self._detokenize_prompt(request)
            opening.logprobs = self._encode_logprob_lists(
                prompt.token_ids, [None, *(request.prompt_logprobs or ())], offsets
            )
        elif self.api_request.echo:
            opening.text = self._detokenize_prompt(request)[0] if prompt.text is None else prompt.text
        return opening

    def _encode_logprob_lists(
        self, tokens: list[int], positions: Sequence[TokenLogprobs | None], offsets: list[int]
    ) -> dict[str, bytes]:
        return {
            "tokens": encode_array_items(map(self._token_text, tokens)),
            "token_logprobs": encode_array_items(at and max(at.logprob, MIN_LOGPROB) for at in positions),
            "top_logprobs": encode_array_items(at and self._build_top_logprobs(at) for at in positions),
            "text_offset": encode_array_items(offsets),
        }

    def _build_top_logprobs(self, position: TokenLogprobs) -> dict[str, float]:
        scores = [
            *zip(position.top_token_ids, position.top_logprobs, strict=True),
            (position.token_id, position.logprob),
        ]
        return {self._token_text(token): max(logprob, MIN_LOGPROB) for token, logprob in scores}

    def _detokenize_prompt(self, request: Request) -> tuple[str, list[int]]:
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


class ChatCompletionResponseBuilder(OpenAIResponseBuilder):
    id_prefix, response_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    api_request: ChatCompletionRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._num_calls = dict.fromkeys(self._index_and_request, 0)  # that have begun
        self._is_in_content = {
            choice: not (choice.parser and choice.parser.in_reasoning) for choice in self._index_and_request
        }
        self._sends_role_chunks = self.api_request.stream and self.api_request.n > 1

    def _build_opening_choices(self) -> list[Json]:
        """OpenAI's client needs several choices to begin in order, and counts the logprobs that begin one twice."""
        entry: Json = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None, "stop_reason": None}
        if self._returns_token_ids:
            entry["token_ids"] = []
        return [{"index": index} | entry for index in range(self.api_request.n)] if self._sends_role_chunks else []

    def _build_top_level_fields(self) -> Json:
        """A chat has one prompt, so what is said of it stands outside the choices."""
        return self._build_prompt_fields(self.engine_requests[0])

    def _build_usage(self) -> Json:
        return super()._build_usage() | {"completion_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens}}

    def _build_choice_fields(self, request: Request, choice: OutputProcessor, reply: ChoiceOutput, first: bool) -> Json:
        text = self._echo_text + reply.text if first else reply.text
        message: Json = {"role": "assistant"} if first and not self._sends_role_chunks else {}
        reasoning = "".join([piece for kind, piece in reply.parts if kind == "reasoning"])
        if reply.parts:
            self._is_in_content[choice] = reply.parts[-1].kind == "content"
        if text or self._is_in_content[choice]:  # clients take even empty content for the end of the reasoning
            message["content"] = text
        if reasoning and self.api_request.include_reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := self._build_tool_calls(choice, reply.parts):
            message["tool_calls"] = calls
        if not self.api_request.stream:
            nothing = dict.fromkeys(["reasoning", "reasoning_content", "refusal"])
            message = {"content": None if reasoning or calls else ""} | nothing | message
        logprobs = (
            {"content": [self._encode_logprobs(at) for at in reply.logprobs]} if self.api_request.logprobs else None
        )
        return {"delta" if self.api_request.stream else "message": message, "logprobs": logprobs}

    def _build_tool_calls(self, choice: OutputProcessor, parts: list[OutputPart]) -> list[Json]:
        """A stream gets what is new of each. A whole message gets those that are finished."""
        calls: list[Json] = []
        for kind, text in merge_parts(parts):
            if kind == "name":
                self._num_calls[choice] += 1
                calls.append(
                    {"id": random_id("call_"), "type": "function", "function": {"name": text, "arguments": ""}}
                )
            elif kind == "arguments":
                calls = calls or [{"function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        if not calls:
            return calls
        if self.api_request.stream:
            return [{"index": index} | call for index, call in enumerate(calls, self._num_calls[choice] - len(calls))]
        return calls[: parts.count(OutputPart("end"))]

    @cached_property
    def _echo_text(self) -> str:
        last = self.api_request.messages[-1]
        if not (self.api_request.echo and last.role == "assistant" and last.content):
            return ""
        return last.content if isinstance(last.content, str) else "\n".join(part.text for part in last.content)
