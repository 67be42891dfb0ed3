"""Turns request bodies into engine requests. A long prompt makes this slow, so the routes call it in a thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rorqual.engine.prompts import Prompt, PromptEncoder
from rorqual.engine.requests import Request, RequestFactory
from rorqual.engine.sampling_params import SamplingParams
from rorqual.errors import RequestError
from rorqual.server.answers import Answer, ChatAnswer, CompletionAnswer
from rorqual.server.errors import UnknownModelError
from rorqual.server.protocol import ChatBody, CompletionBody, GenerationBody

MAX_CHOICES = 1024  # in one HTTP request: prompts times n


@dataclass(frozen=True)
class Service:
    names: Sequence[str]  # answers carry the first
    encoder: PromptEncoder
    factory: RequestFactory
    defaults: dict[str, Any]

    def completion(self, body: CompletionBody) -> Answer:
        params = self._params(body, len(body.prompts))
        prompts = [self.encoder.encode(prompt, body.add_special_tokens) for prompt in body.prompts]
        requests = [self._request(body, prompt, params, body.prompt_only) for prompt in prompts]
        return CompletionAnswer(body, requests, self.names[0], self.encoder.tokenizer)

    def chat(self, body: ChatBody) -> Answer:
        try:
            params = self._params(body, 1)
            # A full dump would fail on unknown keys that are deeply nested.
            messages = [dict(message) | message.model_dump(include={"content"}) for message in body.messages]
            prompt = self.encoder.encode_chat(
                messages, body.add_generation_prompt, body.continue_final_message, body.chat_template_kwargs
            )
            return ChatAnswer(body, [self._request(body, prompt, params)], self.names[0], self.encoder.tokenizer)
        except RequestError as error:
            raise _in_chat_terms(error, body) from None

    def _params(self, body: GenerationBody, prompts: int) -> SamplingParams:
        if body.model and body.model not in self.names:
            raise UnknownModelError(f"there is no model {body.model[:200]!r}: this is {self.names[0]!r}", "model")
        body.refuse_unsupported()
        params = SamplingParams(**self.defaults | body.sampling_options())
        if prompts * params.n > MAX_CHOICES:
            raise RequestError(f"n={params.n} for {prompts} prompts is more than {MAX_CHOICES} choices", "n")
        return params

    def _request(
        self, body: GenerationBody, prompt: Prompt, params: SamplingParams, prompt_only: bool = False
    ) -> Request:
        request = self.factory.create(prompt, params, body.cache_salt, prompt_only)
        room = request.choices[0].sequence.sampling.max_tokens
        # Unlike the default, a limit that the caller set is refused if it does not fit, as OpenAI and vLLM do.
        if (body.sampling_options().get("max_tokens") or 0) > room:
            raise RequestError(
                f"max_tokens={params.max_tokens} is too large: the maximum context length is "
                f"{self.factory.limits.max_model_len} tokens, and the prompt leaves {room}",
                "max_tokens",
            )
        return request


def _in_chat_terms(error: RequestError, body: ChatBody) -> RequestError:
    """An error names the field that the caller wrote."""
    names = {"logprobs": "top_logprobs", "prompt": "messages"}
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    if error.field is None or error.field not in names:
        return error
    name = names[error.field]
    return RequestError(str(error).replace(f"{error.field}=", f"{name}=", 1), name)
