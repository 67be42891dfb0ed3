"""Runs the real HTTP application in a thread, in front of a fake engine core that plays back scripted replies."""

import asyncio
import json
import socket
import threading
from collections import deque
from contextlib import contextmanager, suppress
from functools import cached_property

import httpx
import uvicorn
from msgspec.structs import replace

from rorqual.config import EngineConfig
from rorqual.engine.messages import COMMAND_DECODER, AddRequests, EngineCoreOutputs, encode_frame, receive_frame
from rorqual.frontend.async_client import AsyncEngineClient
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import PromptEncoder
from rorqual.scheduler.messages import (
    EngineCoreOutput,
    EngineLimits,
    EngineStats,
    SchedulerStats,
    SpecDecodeStats,
    TokenLogprobs,
)
from rorqual.server.api.service import ApiService
from rorqual.server.http.app import create_app
from rorqual.server.http.request_ids import RequestIdMiddleware
from tests.support.servers import TIMEOUT_S, post_json
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_deepseek_tokenizer

MODEL = "tiny"
NUM_CACHED_TOKENS = 3  # The fake engine core reports this prefix hit for every prompt.
IDLE_STATS = EngineStats(
    load=SchedulerStats(running=0, waiting=0, used_pages=0, total_pages=1, preemptions=0, steps=0),
    steps={},
    indexed={},
    speculation=SpecDecodeStats(),
)


class ScriptedServer:
    """The test's handle on the server, which also stands in for `EngineCoreProcess`.

    Each sequence plays the next reply that `set_replies` was given. If none is left, the sequence ends at once.
    """

    def __init__(self, service, url):
        self.service = service
        self.tokenizer = service.encoder.tokenizer
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=TIMEOUT_S, trust_env=False)
        self.received_requests = []  # Every `NewRequest` that has reached the fake engine core.

        # Tests set these to change how the replies are delivered.
        self.tokens_per_step = 1
        self.plays_last_choice_first = False
        self.sends_all_steps_at_once = False

        self._replies = deque()
        self.channel, self._core_channel = socket.socketpair()

    def set_replies(self, *replies):
        """Sets the replies of the next sequences.

        A reply is text or token ids, which the end-of-sequence token follows, or a single `EngineCoreOutput`.
        """
        self._replies = deque(
            self.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
            for reply in replies
        )

    @property
    def last_request(self):
        return self.received_requests[-1]

    @property
    def last_prompt(self):
        """The decoded prompt of the last request."""
        return self.tokenizer.decode(self.last_request.prompt_token_ids)

    @property
    def last_sampling_params(self):
        return self.last_request.sampling_params

    @property
    def last_grammar(self):
        constraints = self.last_request.constraints
        return constraints.grammar if constraints else None

    @cached_property
    def openai(self):
        import openai  # The import takes seconds, and many tests do without it.

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, _strict_response_validation=True)

    def post(self, route, /, **body):
        return post_json(self.http, route, body)

    def create_app(self, engine):
        return create_app(self.service, engine, lambda: b"")

    # `AsyncEngineClient` calls these two methods to detect a hang, which a scripted reply cannot cause.
    def record_report(self):
        pass

    async def watch_for_hang(self):
        pass

    def run_engine_core(self):
        """Answers each request with its scripted replies, until the channel closes."""
        with self._core_channel, suppress(EOFError, OSError):
            while True:
                command = COMMAND_DECODER.decode(receive_frame(self._core_channel))
                if isinstance(command, AddRequests):
                    for request in command.iter_requests():
                        self.received_requests.append(request)
                        self.play_request(request)

    def play_request(self, request):
        outputs_by_choice = [list(self._iter_outputs(seq)) for seq in request.iter_sequences()]
        if self.plays_last_choice_first:
            outputs_by_choice.reverse()

        for outputs in outputs_by_choice:
            if self.sends_all_steps_at_once:
                self.send_outputs(outputs)
            else:
                for output in outputs:
                    self.send_outputs([output])

    def send_outputs(self, outputs):
        self._core_channel.sendall(encode_frame(EngineCoreOutputs(outputs, IDLE_STATS)))

    def _iter_outputs(self, seq):
        """Yields an `EngineCoreOutput` for each step of the next reply."""
        reply = self._replies.popleft() if self._replies else []
        if isinstance(reply, EngineCoreOutput):
            yield replace(reply, seq_id=seq.seq_id)
            return

        params = seq.sampling_params
        eos_token_id = self.tokenizer.eos_token_id if self.tokenizer else None
        token_ids = [*reply, eos_token_id or EOS][: params.max_tokens]
        finish_reason = "stop" if len(token_ids) > len(reply) else "length"
        prompt_logprobs = fake_logprobs(seq.prompt_token_ids[1:], params.prompt_logprobs)

        for start in range(0, len(token_ids), self.tokens_per_step):
            end = start + self.tokens_per_step
            yield EngineCoreOutput(
                seq_id=seq.seq_id,
                new_token_ids=token_ids[start:end],
                finish_reason=finish_reason if end >= len(token_ids) else None,
                num_cached_tokens=NUM_CACHED_TOKENS,
                logprobs=fake_logprobs(token_ids[start:end], params.logprobs),
                prompt_logprobs=prompt_logprobs if start == 0 else None,
            )


def fake_logprobs(token_ids, num_top_logprobs):
    """Gives each token the logprob -1, and lists the token itself as all of its alternatives."""
    if num_top_logprobs is None:
        return None
    return [
        TokenLogprobs(
            token_id=token_id,
            logprob=-1.0,
            rank=1,
            top_token_ids=[token_id] * num_top_logprobs,
            top_logprobs=[-1.0] * num_top_logprobs,
        )
        for token_id in token_ids
    ]


def failed_output(message, is_model_error=False):
    """Returns a reply for `set_replies` that ends its sequence with an error."""
    return EngineCoreOutput(
        seq_id=0, new_token_ids=[], finish_reason="error", error=message, is_model_error=is_model_error
    )


def write_deepseek_text_files(folder, version="v4", **config):
    """Writes a DeepSeek tokenizer and a minimal config.json, which is all that the chat format needs."""
    write_deepseek_tokenizer(folder, version)
    model_type = "deepseek_" + version.replace(".", "")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | config))
    return folder


def parse_named_events(response):
    """Returns the JSON events of a Messages or Responses stream, and checks that each is named after its type."""
    events = []
    for block in filter(None, response.text.split("\n\n")):
        name_line, data_line = block.split("\n")
        event = json.loads(data_line.removeprefix("data: "))
        assert name_line == f"event: {event['type']}"
        events.append(event)
    return events


@contextmanager
def run_scripted_server(
    folder,
    max_model_len=16384,
    vocab_size=VOCAB_SIZE,
    skip_tokenizer_init=False,
    server_class=ScriptedServer,
    **default_chat_template_kwargs,
):
    """Yields a `ScriptedServer` for the model in `folder`, which needs config.json and a tokenizer but no weights."""
    encoder = PromptEncoder(EngineConfig(model=str(folder), skip_tokenizer_init=skip_tokenizer_init), folder)
    limits = EngineLimits(vocab_size=vocab_size, max_model_len=max_model_len, max_logprobs=20, eos_token_ids=())
    service = ApiService(
        model_names=[MODEL],
        encoder=encoder,
        input_processor=InputProcessor(limits, encoder.tokenizer, seed=0),
        default_sampling_params={},
        default_chat_template_kwargs=default_chat_template_kwargs,
    )

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _, port = listener.getsockname()
    server = server_class(service, f"http://127.0.0.1:{port}")
    engine = AsyncEngineClient(server, IDLE_STATS)
    app = server.create_app(engine)
    http_server = uvicorn.Server(uvicorn.Config(RequestIdMiddleware(app), lifespan="off", log_config=None))

    async def serve():
        await engine.connect()
        output_handler = asyncio.create_task(engine.run_output_handler())
        await http_server.serve([listener])
        output_handler.cancel()

    http_thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    http_thread.start()
    threading.Thread(target=server.run_engine_core, daemon=True).start()
    try:
        with server.http:
            yield server
    finally:
        http_server.should_exit = True
        http_server.force_exit = True
        http_thread.join()
        server.channel.close()
        service.input_processor.close()
