"""The engine as a Python object, in the caller's process."""

import difflib
import gc
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from itertools import groupby
from numbers import Integral
from os import PathLike
from pathlib import Path
from types import FrameType
from typing import Any, Self

from rorqual import compat
from rorqual.checkpoint.source import resolve_model
from rorqual.config import DEFAULT_MODEL, EngineConfig
from rorqual.engine.core import EngineCore
from rorqual.engine.executor.worker import run_if_torchrun_worker
from rorqual.engine.preflight import check_engine
from rorqual.errors import CheckpointError, ConfigError, EngineError, RequestError, explain_oom
from rorqual.files import read_text
from rorqual.frontend.generation_config import resolve_sampling_defaults
from rorqual.frontend.input_processor import InputProcessor, Request
from rorqual.frontend.output_processor import ChoiceOutput
from rorqual.frontend.outputs import CompletionOutput, RequestOutput, build_logprob_dict
from rorqual.frontend.prompts import Prompt, PromptEncoder
from rorqual.frontend.sampling_params import SamplingParams
from rorqual.logs import configure_logging
from rorqual.models.loader import ModelLoader
from rorqual.progress import progress_bar
from rorqual.scheduler.messages import EngineStats, NewRequest
from rorqual.text.chat.conversation import Chat, Message, normalize_thinking_kwargs
from rorqual.text.tokenizer import Tokenizer

PromptInput = str | Sequence[int] | Mapping[str, Any]
SamplingParamsInput = SamplingParams | Sequence[SamplingParams] | None

_allocating_outputs = explain_oom(
    "the prompts and their outputs", "pass fewer prompts to each call, or lower n or logprobs"
)


class LLM:
    """Loads a model and generates from it. `options` are the fields of `EngineConfig`, and vLLM's in `compat`.

    Its memory, threads and processes are released by `close`, at the end of a `with` block, or when the last reference
    to it goes.
    """

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        chat_template: str | PathLike[str] | None = None,
        generation_config: str | PathLike[str] | None = "auto",
        override_generation_config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        configure_logging()
        self.config = _build_engine_config(model, options)
        template = _load_chat_template(chat_template)
        run_if_torchrun_worker(self.config)
        folder = resolve_model(self.config, check_engine)
        with explain_oom("the tokenizer", "set skip_tokenizer_init and send token ids"):
            try:
                self._prompt_encoder = PromptEncoder(self.config, folder, template)
            except CheckpointError:
                ModelLoader(self.config, folder)  # a fault in the model itself matters more
                raise
        self._sampling_defaults = resolve_sampling_defaults(
            folder, generation_config or "auto", override_generation_config or {}
        )
        self._lock = threading.RLock()  # calls from several threads take turns
        with ExitStack() as started:  # a failed start ends whatever had started
            core = started.enter_context(closing(EngineCore(self.config, folder)))
            self._input_processor = InputProcessor(core.limits, self._prompt_encoder.tokenizer, self.config.seed)
            started.callback(self._input_processor.close)
            self._core: EngineCore | None = core
            self._finalizer = weakref.finalize(self, started.pop_all().close)

    @_allocating_outputs
    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: SamplingParamsInput = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
        priority: None = None,
    ) -> list[RequestOutput]:
        """A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids`. Outputs keep their order."""
        _refuse_unsupported(lora_request=lora_request, priority=priority)
        batch: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if batch and isinstance(batch[0], Integral):
            batch = [batch]
        return self._generate([self._parse_prompt(prompt) for prompt in batch], sampling_params, use_tqdm)

    @_allocating_outputs
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParamsInput = None,
        use_tqdm: bool = True,
        *,
        lora_request: None = None,
        priority: None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Message] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        _refuse_unsupported(lora_request=lora_request, priority=priority)
        format_name = "chat_template_content_format"
        compat.check_restricted_option(
            format_name, chat_template_content_format, compat.RESTRICTED_OPTIONS[format_name]
        )
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        chats = [
            Chat(
                conversation,
                tools or (),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_kwargs=normalize_thinking_kwargs(chat_template_kwargs or {}),
            )
            for conversation in conversations
        ]
        prompts = [(self._prompt_encoder.encode_chat(chat, self.max_model_len, chat_template), None) for chat in chats]
        return self._generate(prompts, sampling_params, use_tqdm)

    @property
    def max_model_len(self) -> int:
        return self._input_processor.limits.max_model_len

    def get_tokenizer(self) -> Tokenizer:
        if self._prompt_encoder.tokenizer is None:
            raise ConfigError("no tokenizer is loaded")
        return self._prompt_encoder.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._sampling_defaults)

    def stats(self) -> EngineStats:
        with self._lock:
            return self._require_core().stats()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        with self._lock:
            return self._require_core().reset_prefix_cache(reset_running_requests)

    def close(self) -> None:
        with self._lock:
            self._core = None
            self._finalizer()
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_core(self) -> EngineCore:
        if self._core is None:
            raise EngineError("this LLM is closed")
        return self._core

    def _parse_prompt(self, prompt: PromptInput) -> tuple[Prompt, str | None]:
        """The prompt and its cache salt."""
        if not isinstance(prompt, Mapping):
            return self._prompt_encoder.encode(prompt), None
        if "multi_modal_data" in prompt:
            raise RequestError("images and other media are not supported: rorqual runs text models", "multi_modal_data")
        content = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if content is None or prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            expected = "prompt or prompt_token_ids, and perhaps cache_salt"
            raise RequestError(f"a prompt's dict must hold {expected}; this one holds {list(prompt)}", "prompt")
        return self._prompt_encoder.encode(content), prompt.get("cache_salt")

    def _generate(
        self, prompts: Sequence[tuple[Prompt, str | None]], params: SamplingParamsInput, bar: bool
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(item, SamplingParams) for item in each):
            expected = f"one SamplingParams, or a list with one for each of the {len(prompts)} prompts"
            raise RequestError(f"sampling_params must be {expected}", "sampling_params")
        # All are checked before any runs.
        requests = self._create_requests(prompts, each)
        total = sum(len(request.choices) for request in requests)
        with self._lock, _defer_interrupt() as interrupted, progress_bar("Generating", total, bar) as advance:
            core = self._require_core()
            try:
                _run_engine(core, requests, interrupted, advance)
            except BaseException:
                self.close()  # a step that stopped half-way leaves the cache in an unknown state
                raise
        return [self._build_request_output(request) for request in requests]

    def _create_requests(
        self, prompts: Sequence[tuple[Prompt, str | None]], each: Sequence[SamplingParams]
    ) -> list[Request]:
        """Neighbours with the same parameters and salt share all that is built from those, such as a grammar."""
        self._require_core()
        requests = []
        for _, group in groupby(range(len(prompts)), lambda index: (id(each[index]), prompts[index][1])):
            indices = list(group)
            salt = prompts[indices[0]][1]
            requests += self._input_processor.create_requests(
                [prompts[index][0] for index in indices], each[indices[0]], salt
            )
        return requests

    def _build_request_output(self, request: Request) -> RequestOutput:
        tokenizer = self._prompt_encoder.tokenizer if request.params.detokenize else None
        first, scored = request.choices[0], request.params.prompt_logprobs is not None
        return RequestOutput(
            request_id=str(first.sequence.seq_id),
            prompt=request.prompt.text,
            prompt_token_ids=request.prompt.token_ids,
            prompt_logprobs=[None, *(build_logprob_dict(at, tokenizer) for at in first.prompt_logprobs or ())]
            if scored
            else None,
            outputs=[
                _build_completion_output(index, choice.output, tokenizer)
                for index, choice in enumerate(request.choices)
            ],
            num_cached_tokens=first.num_cached_tokens,
        )


def _build_engine_config(model: str | PathLike[str], options: Mapping[str, Any]) -> EngineConfig:
    own = {option.name for option in fields(EngineConfig)}
    known = own | compat.OPTION_NAMES
    for name in options:
        if name not in known:
            hint = "".join(f": did you mean {near}?" for near in difflib.get_close_matches(name, known, n=1))
            raise ConfigError(f"rorqual has no option {name}{hint}")
    config = EngineConfig(model=str(model), **{name: value for name, value in options.items() if name in own})
    return compat.apply_compat_options(config, {name: value for name, value in options.items() if name not in own}, str)


def _load_chat_template(template: str | PathLike[str] | None) -> str | None:
    """As in vLLM, it is a template's source or its file. Text without a Jinja tag cannot show any message."""
    if template is None or (isinstance(template, str) and (not template or "{" in template)):
        return template
    path = Path(template).expanduser()
    if not os.path.isfile(path):
        raise ConfigError(f"chat_template {str(template)[:200]!r} is neither a Jinja template nor a file")
    source = read_text(path, ConfigError)
    if not source.strip():
        raise ConfigError(f"the chat template {path} is empty")
    return source


def _refuse_unsupported(**keywords: object) -> None:
    """Programs that were written for vLLM often pass these as None."""
    for name, value in keywords.items():
        if value is not None:
            raise RequestError(f"{name} is not supported, and must be None", name)


def _run_engine(
    core: EngineCore, requests: list[Request], interrupted: threading.Event, done: Callable[[int], None]
) -> None:
    live = {choice.sequence.seq_id: choice for request in requests for choice in request.choices}
    for request in requests:
        for sequence in NewRequest.from_sequences([choice.sequence for choice in request.choices]).iter_sequences():
            core.add_sequence(sequence)
    while live and not interrupted.is_set():
        for update in core.step():
            if update.seq_id in live and live[update.seq_id].process(update).finish_reason:
                del live[update.seq_id]
                core.abort(update.seq_id)  # the core knows nothing of stop strings
                done(1)
    for id in live:
        core.abort(id)


def _build_completion_output(index: int, reply: ChoiceOutput, tokenizer: Tokenizer | None) -> CompletionOutput:
    return CompletionOutput(
        index=index,
        text=reply.text,
        token_ids=reply.token_ids,
        cumulative_logprob=sum(at.logprob for at in reply.logprobs) if reply.logprobs else None,
        logprobs=[build_logprob_dict(at, tokenizer) for at in reply.logprobs] or None,
        finish_reason=reply.finish_reason,
        stop_reason=reply.error or reply.stop_reason,
    )


@contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event and is raised when the block ends. A second is raised at once."""
    interrupted = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return

    def defer(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted.set()

    signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
