"""Turns request bodies into engine requests. A long prompt makes this slow, so the routes call it in a thread."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from rorqual.errors import RequestError
from rorqual.frontend.input_processor import Request, RequestFactory
from rorqual.frontend.prompts import Prompt, PromptEncoder
from rorqual.frontend.sampling_params import SamplingParams, StructuredOutputsParams
from rorqual.server.api.anthropic.request import MessagesBody
from rorqual.server.api.anthropic.response import MessagesAnswer
from rorqual.server.api.base import Answer, Body, Conversation, GenerationBody
from rorqual.server.api.openai.request import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from rorqual.server.api.openai.response import ChatAnswer, CompletionAnswer
from rorqual.server.api.responses.request import ResponsesBody
from rorqual.server.api.responses.response import ResponsesAnswer
from rorqual.server.http.errors import UnknownModelError
from rorqual.server.http.threads import key_index
from rorqual.text.chat.conversation import Chat, Json, settle_thinking
from rorqual.text.chat.output_parser import ReplyParser
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.tool_grammar import tool_grammar

MAX_CHOICES = 1024  # in one HTTP request: prompts times n
MAX_COUNTED = 2**21  # tokens of a text that is only counted, unless the context is longer

_ANSWERS: dict[type, type[Answer]] = {
    ChatBody: ChatAnswer,
    MessagesBody: MessagesAnswer,
    ResponsesBody: ResponsesAnswer,
}


@dataclass(frozen=True)
class Service:
    names: Sequence[str]  # answers carry the first
    encoder: PromptEncoder
    factory: RequestFactory
    defaults: Json  # for sampling
    template_defaults: Json = field(default_factory=dict)

    def completion(self, body: CompletionBody) -> Answer:
        with self._checked(body):
            params, most = self._params(body, len(body.prompts)), self.factory.limits.max_model_len
            prompts = (self.encoder.encode(prompt, body.add_special_tokens, most) for prompt in body.prompts)
            requests = self._requests(body, prompts, params, body.prompt_only)
            return CompletionAnswer(body, requests, self.names[0], self.encoder.tokenizer)

    def chat(self, body: ChatBody | MessagesBody | ResponsesBody) -> Answer:
        with self._checked(body):
            params, chat = self._params(body, 1), self._chat(body)
            prompt = self.encoder.encode_chat(chat, self.factory.limits.max_model_len)
            calls, functions = self.encoder.chat_format().calls, chat.callable_functions()
            schema = _answer_schema(params) if functions and chat.tool_choice.mode == "auto" else None
            if grammar := tool_grammar(calls, functions, chat.tool_choice, schema):
                params = replace(params, structured_outputs=StructuredOutputsParams(grammar=grammar))
            try:
                [request] = self._requests(body, [prompt], params)
            except RequestError as error:
                if not grammar or error.field != "structured_outputs":
                    raise
                what = "tools, with the schema of the answer," if schema is not None else "tools"
                cause = re.sub(
                    r"^\S+ (cannot be enforced: )?(at \d+\(\d+\): )?", "", str(error)
                )  # of a grammar of ours
                raise RequestError(f"{what} cannot be enforced: {cause}", "tools") from None
            rules = calls if functions else None, chat.tool_choice, params.structured_outputs is not None
            parser = ReplyParser(self._tokenizer("messages"), prompt.token_ids, *rules)
            for choice in request.choices:
                choice.parser = parser.clone()
            return _ANSWERS[type(body)](body, [request], self.names[0], self.encoder.tokenizer)

    def count(self, body: Conversation) -> int:
        with self._checked(body):
            return len(self.encoder.encode_chat(self._chat(body), self._most_counted).token_ids)

    def tokenize(self, body: TokenizeBody) -> Json:
        with self._checked(body):
            tokenizer = self._tokenizer("prompt")
            if body.prompt is None:
                prompt = self.encoder.encode_chat(self._chat(body), self._most_counted)
            else:
                prompt = self.encoder.encode(body.prompt, body.add_special_tokens is not False, self._most_counted)
            ids = prompt.token_ids
            pieces = [tokenizer.piece(id) for id in ids] if body.return_token_strs else None
            length = self.factory.limits.max_model_len
            return {"count": len(ids), "max_model_len": length, "tokens": ids, "token_strs": pieces}

    def detokenize(self, body: DetokenizeBody) -> Json:
        with self._checked(body):
            if len(body.tokens) > self._most_counted:
                raise RequestError(f"tokens has more than {self._most_counted} ids", "tokens")
            if (token := max(body.tokens, default=0)) >= (size := self.factory.limits.vocab_size):
                raise RequestError(f"tokens holds token id {token}, but the vocabulary is 0 to {size - 1}", "tokens")
            return {"prompt": self._tokenizer("tokens").decode_long(body.tokens)}

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            raise UnknownModelError(f"there is no model {name[:200]!r}: this is {self.names[0]!r}", "model")

    @property
    def _most_counted(self) -> int:
        return max(MAX_COUNTED, self.factory.limits.max_model_len)

    @contextmanager
    def _checked(self, body: Body) -> Iterator[None]:
        """An error names the field that the caller wrote."""
        self.check_model(body.model)
        body.refuse_unsupported()
        try:
            yield
        except RequestError as error:
            raise body.in_own_terms(error) from None

    def _tokenizer(self, field: str) -> Tokenizer:
        if self.encoder.tokenizer is None:
            raise RequestError("this route needs a tokenizer, and none is loaded", field)
        return self.encoder.tokenizer

    def _chat(self, body: Conversation) -> Chat:
        chat = body.chat()
        return replace(chat, variables=settle_thinking(self.template_defaults) | settle_thinking(chat.variables))

    def _params(self, body: GenerationBody, prompts: int) -> SamplingParams:
        params = SamplingParams(**self.defaults | body.sampling_options())
        if prompts * params.n > MAX_CHOICES:
            raise RequestError(f"n={params.n} for {prompts} prompts is more than {MAX_CHOICES} choices", "n")
        return params

    def _requests(
        self, body: GenerationBody, prompts: Iterable[Prompt], params: SamplingParams, prompt_only: bool = False
    ) -> list[Request]:
        requests = self.factory.create_all(prompts, params, body.cache_salt, prompt_only, tenant=key_index())
        room = min(request.choices[0].sequence.sampling.max_tokens for request in requests)
        # Unlike the default, a limit that the caller set is refused if it does not fit, as OpenAI and vLLM do.
        if (body.sampling_options().get("max_tokens") or 0) > room and not body.shrinks_to_fit:
            raise RequestError(
                f"max_tokens={params.max_tokens} is too large: the maximum context length is "
                f"{self.factory.limits.max_model_len} tokens, and the prompt leaves {room}",
                "max_tokens",
            )
        return requests


def _answer_schema(params: SamplingParams) -> Json | None:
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
