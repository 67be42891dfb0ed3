"""Turns request bodies into engine requests. A long prompt makes this slow, so the routes call it in a thread."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from rorqual.errors import RequestError
from rorqual.frontend.input_processor import InputProcessor, Request
from rorqual.frontend.prompts import Prompt, PromptEncoder
from rorqual.frontend.sampling_params import SamplingParams, StructuredOutputsParams
from rorqual.server.api.anthropic.request import AnthropicMessagesRequest
from rorqual.server.api.anthropic.response import AnthropicResponseBuilder
from rorqual.server.api.base.request import BaseRequest, ConversationRequest, GenerationRequest
from rorqual.server.api.base.response import ResponseBuilder
from rorqual.server.api.openai.request import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from rorqual.server.api.openai.response import ChatCompletionResponseBuilder, CompletionResponseBuilder
from rorqual.server.api.responses.request import ResponsesRequest
from rorqual.server.api.responses.response import ResponsesResponseBuilder
from rorqual.server.http.context import current_api_key_idx
from rorqual.server.http.errors import UnknownModelError
from rorqual.text.chat.conversation import Chat, Json, normalize_thinking_kwargs
from rorqual.text.chat.output_parser import OutputParser
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.tool_grammar import build_tool_grammar

MAX_CHOICES = 1024  # in one HTTP request: prompts times n
MAX_TOKENIZE_LEN = 2**21  # tokens of a text that is only counted, unless the context is longer

_CHAT_RESPONSE_BUILDERS: dict[type, type[ResponseBuilder]] = {
    ChatCompletionRequest: ChatCompletionResponseBuilder,
    AnthropicMessagesRequest: AnthropicResponseBuilder,
    ResponsesRequest: ResponsesResponseBuilder,
}


@dataclass(frozen=True)
class ApiService:
    model_names: Sequence[str]  # answers carry the first
    encoder: PromptEncoder
    input_processor: InputProcessor
    default_sampling_params: Json  # for sampling
    default_chat_template_kwargs: Json = field(default_factory=dict)

    def prepare_completion(self, body: CompletionRequest) -> ResponseBuilder:
        with self._check_request(body):
            params, most = (
                self._build_sampling_params(body, len(body.prompts)),
                self.input_processor.limits.max_model_len,
            )
            prompts = (self.encoder.encode(prompt, body.add_special_tokens, most) for prompt in body.prompts)
            requests = self._create_engine_requests(body, prompts, params, body.is_prompt_only)
            return CompletionResponseBuilder(body, requests, self.model_names[0], self.encoder.tokenizer)

    def prepare_chat(
        self, body: ChatCompletionRequest | AnthropicMessagesRequest | ResponsesRequest
    ) -> ResponseBuilder:
        with self._check_request(body):
            params, chat = self._build_sampling_params(body, 1), self._build_chat(body)
            prompt = self.encoder.encode_chat(chat, self.input_processor.limits.max_model_len)
            calls, functions = self.encoder.get_chat_format().tool_format, chat.get_callable_functions()
            schema = _extract_content_schema(params) if functions and chat.tool_choice.mode == "auto" else None
            if grammar := build_tool_grammar(calls, functions, chat.tool_choice, schema):
                params = replace(params, structured_outputs=StructuredOutputsParams(grammar=grammar))
            try:
                [request] = self._create_engine_requests(body, [prompt], params)
            except RequestError as error:
                if not grammar or error.field != "structured_outputs":
                    raise
                what = "tools, with the schema of the answer," if schema is not None else "tools"
                cause = re.sub(
                    r"^\S+ (cannot be enforced: )?(at \d+\(\d+\): )?", "", str(error)
                )  # of a grammar of ours
                raise RequestError(f"{what} cannot be enforced: {cause}", "tools") from None
            rules = calls if functions else None, chat.tool_choice, params.structured_outputs is not None
            parser = OutputParser(self._require_tokenizer("messages"), prompt.token_ids, *rules)
            for choice in request.choices:
                choice.parser = parser.clone()
            return _CHAT_RESPONSE_BUILDERS[type(body)](body, [request], self.model_names[0], self.encoder.tokenizer)

    def count_tokens(self, body: ConversationRequest) -> int:
        with self._check_request(body):
            return len(self.encoder.encode_chat(self._build_chat(body), self._max_tokenize_len).token_ids)

    def tokenize(self, body: TokenizeRequest) -> Json:
        with self._check_request(body):
            tokenizer = self._require_tokenizer("prompt")
            if body.prompt is None:
                prompt = self.encoder.encode_chat(self._build_chat(body), self._max_tokenize_len)
            else:
                prompt = self.encoder.encode(body.prompt, body.add_special_tokens is not False, self._max_tokenize_len)
            ids = prompt.token_ids
            pieces = [tokenizer.id_to_token(id) for id in ids] if body.return_token_strs else None
            length = self.input_processor.limits.max_model_len
            return {"count": len(ids), "max_model_len": length, "tokens": ids, "token_strs": pieces}

    def detokenize(self, body: DetokenizeRequest) -> Json:
        with self._check_request(body):
            if len(body.tokens) > self._max_tokenize_len:
                raise RequestError(f"tokens has more than {self._max_tokenize_len} ids", "tokens")
            if (token := max(body.tokens, default=0)) >= (size := self.input_processor.limits.vocab_size):
                raise RequestError(f"tokens holds token id {token}, but the vocabulary is 0 to {size - 1}", "tokens")
            return {"prompt": self._require_tokenizer("tokens").decode_without_gil(body.tokens)}

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            raise UnknownModelError(f"there is no model {name[:200]!r}: this is {self.model_names[0]!r}", "model")

    @property
    def _max_tokenize_len(self) -> int:
        return max(MAX_TOKENIZE_LEN, self.input_processor.limits.max_model_len)

    @contextmanager
    def _check_request(self, body: BaseRequest) -> Iterator[None]:
        """An error names the field that the caller wrote."""
        self.check_model(body.model)
        body.check_supported()
        try:
            yield
        except RequestError as error:
            raise body.rename_error_fields(error) from None

    def _require_tokenizer(self, field: str) -> Tokenizer:
        if self.encoder.tokenizer is None:
            raise RequestError("this route needs a tokenizer, and none is loaded", field)
        return self.encoder.tokenizer

    def _build_chat(self, body: ConversationRequest) -> Chat:
        chat = body.to_chat()
        return replace(
            chat,
            template_kwargs=normalize_thinking_kwargs(self.default_chat_template_kwargs)
            | normalize_thinking_kwargs(chat.template_kwargs),
        )

    def _build_sampling_params(self, body: GenerationRequest, prompts: int) -> SamplingParams:
        params = SamplingParams(**self.default_sampling_params | body.sampling_kwargs())
        if prompts * params.n > MAX_CHOICES:
            raise RequestError(f"n={params.n} for {prompts} prompts is more than {MAX_CHOICES} choices", "n")
        return params

    def _create_engine_requests(
        self, body: GenerationRequest, prompts: Iterable[Prompt], params: SamplingParams, prompt_only: bool = False
    ) -> list[Request]:
        requests = self.input_processor.create_requests(
            prompts, params, body.cache_salt, prompt_only, tenant=current_api_key_idx()
        )
        room = min(request.choices[0].sequence.sampling_params.max_tokens for request in requests)
        # Unlike the default, a limit that the caller set is refused if it does not fit, as OpenAI and vLLM do.
        if (body.sampling_kwargs().get("max_tokens") or 0) > room and not body.clamps_max_tokens:
            raise RequestError(
                f"max_tokens={params.max_tokens} is too large: the maximum context length is "
                f"{self.input_processor.limits.max_model_len} tokens, and the prompt leaves {room}",
                "max_tokens",
            )
        return requests


def _extract_content_schema(params: SamplingParams) -> Json | None:
    """Of a reply that could have called a tool, and does not."""
    form: Any = params.structured_outputs
    if form is None:
        return None
    schema = {"type": "object"} if form.json_object else form.json
    if schema is None or form.disable_additional_properties or form.whitespace_pattern:
        message = 'structured_outputs can go with tools only as a plain JSON schema: or else set tool_choice to "none"'
        raise RequestError(message, "structured_outputs")
    try:
        return msgspec.json.decode(schema, type=dict) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        raise RequestError("structured_outputs has a schema that is not a JSON object", "structured_outputs") from None
