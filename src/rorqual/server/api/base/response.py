"""Response builders."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache

import msgspec

from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor
from rorqual.scheduler.messages import TokenLogprobs
from rorqual.server.api.base.request import GenerationRequest
from rorqual.server.http.encoding import encode_raw
from rorqual.server.http.errors import ErrorResponse
from rorqual.text.chat.conversation import Json
from rorqual.text.tokenizer import Tokenizer


def random_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class ResponseBuilder(ABC):
    """Everything that one HTTP request gets back, whole or as events. A subclass words it for one route."""

    id_prefix: str
    keep_alive_event = b""  # what a stream may send while it has nothing to say
    stream_terminator = b""

    def __init__(
        self, body: GenerationRequest, requests: list[Request], model: str, tokenizer: Tokenizer | None
    ) -> None:
        self.api_request = body
        self.engine_requests = requests
        self._tokenizer = tokenizer
        self._id, self._created, self._model_name = random_id(self.id_prefix), int(time.time()), model
        self._started_choices: set[OutputProcessor] = set()
        self._num_prompt_tokens = sum(len(request.prompt.token_ids) for request in requests)
        self._num_output_tokens = self._num_reasoning_tokens = 0  # of what has been worded

    @abstractmethod
    def encode_full_response(self) -> Iterator[bytes]:
        """The JSON of the finished answer, in pieces that are encoded as they are asked for."""

    @abstractmethod
    def build_events(self, choice: OutputProcessor, new: ChoiceOutput) -> list[Json]: ...

    @abstractmethod
    def build_final_events(self) -> list[Json]: ...

    @abstractmethod
    def build_error_events(self, error: ErrorResponse) -> list[Json]:
        """The events that end a stream in place of `last_events`."""

    def needs_thread(self, choice: OutputProcessor) -> bool:
        """Whether this choice's next events take time in proportion to its prompt."""
        return False

    @property
    def _num_cached_tokens(self) -> int:
        """For a route with one prompt."""
        return self.engine_requests[0].choices[0].num_cached_tokens

    def _record_output(self, choice: OutputProcessor, reply: ChoiceOutput) -> None:
        self._started_choices.add(choice)
        self._num_output_tokens += len(reply.token_ids)
        self._num_reasoning_tokens += reply.num_reasoning_tokens

    def _token_text(self, token: int) -> str:
        return _token_text_and_bytes(self._tokenizer, token)[0] if self._tokenizer else f"token_id:{token}"

    def _encode_logprobs(self, at: TokenLogprobs) -> msgspec.Raw:
        top = [
            self._build_logprob_entry(token, logprob)
            for token, logprob in zip(at.top_token_ids, at.top_logprobs, strict=True)
        ]
        return encode_raw(self._build_logprob_entry(at.token_id, at.logprob) | {"top_logprobs": top})

    def _build_logprob_entry(self, token: int, logprob: float) -> Json:
        data = _token_text_and_bytes(self._tokenizer, token)[1] if self._tokenizer else None
        return {"token": self._token_text(token), "logprob": max(logprob, MIN_LOGPROB), "bytes": data}


MIN_LOGPROB = -9999.0  # JSON has no -inf


@lru_cache(maxsize=1 << 15)
def _token_text_and_bytes(tokenizer: Tokenizer, token: int) -> tuple[str, tuple[int, ...]]:
    """A token's spelling and bytes. The alternatives at different positions are mostly the same common tokens."""
    data = tokenizer.token_bytes(token)
    if not tokenizer.has_token(token):
        return f"token_id:{token}", tuple(data)
    try:
        return data.decode(), tuple(data)
    except UnicodeDecodeError:  # parts of characters must stay distinct, since they are keys of top_logprobs
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), tuple(data)
