"""The real HTTP application, in a thread, before a worker that plays back scripts. No model runs."""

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
from rorqual.engine import messages as frames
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
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_deepseek_tokenizer

MODEL = "tiny"
NUM_CACHED_TOKENS = 3  # tokens of every prompt that the worker claims to have found in its cache
_IDLE = EngineStats(SchedulerStats(0, 0, 0, 1, 0, 0), {}, {}, SpecDecodeStats())


class ScriptedServer:
    """Each sequence plays the next script that `say` was given. It ends at once if there is none."""

    def __init__(self, tokenizer, url):
        self.tokenizer = tokenizer
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.received_requests = []  # every `NewRequest`
        self.per_step = 1
        self.last_choice_first = False
        self.in_one_report = False  # all of a sequence's updates
        self._scripts = deque()
        self.channel, self._own_end = socket.socketpair()

    def set_replies(self, *scripts):
        """Each is token ids or text, which end-of-sequence follows, or else one `Update`."""
        self._scripts = deque(self.tokenizer.encode(it, False) if isinstance(it, str) else it for it in scripts)

    @property
    def prompt(self):
        """The text of the latest."""
        return self.tokenizer.decode(self.received_requests[-1].prompt_token_ids)

    @property
    def sampling(self):
        return self.received_requests[-1].sampling_params

    @property
    def grammar(self):
        return self.received_requests[-1].constraints and self.received_requests[-1].constraints.grammar

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, _strict_response_validation=True)

    def post(self, route, **body):
        """Unlike httpx's own JSON, this can send NaN and half a surrogate pair."""
        path = route if route.startswith("/") else f"/v1/{route}"
        return self.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})

    def heard(self, report):
        """A script cannot hang, so it needs no watching."""

    async def watch(self):
        pass

    def work(self):
        with self._own_end, suppress(EOFError, OSError):
            while True:
                if isinstance(
                    command := frames.COMMAND_DECODER.decode(frames.receive_frame(self._own_end)), frames.AddRequests
                ):
                    for request in command.iter_requests():
                        self.received_requests.append(request)
                        self._play(request)

    def _play(self, request):
        plays = [list(self._updates(sequence)) for sequence in request.iter_sequences()]
        for updates in reversed(plays) if self.last_choice_first else plays:
            for reported in [updates] if self.in_one_report else ([update] for update in updates):
                self._own_end.sendall(frames.encode_frame(frames.EngineCoreOutputs(reported, _IDLE)))

    def _updates(self, sequence):
        id, sampling = sequence.seq_id, sequence.sampling_params
        script = self._scripts.popleft() if self._scripts else []
        if isinstance(script, EngineCoreOutput):
            yield replace(script, seq_id=id)
            return
        tokens = [*script, self.tokenizer.eos_token_id or EOS][: sampling.max_tokens]
        for start in range(0, len(tokens), self.per_step):
            step, last = tokens[start : start + self.per_step], start + self.per_step >= len(tokens)
            reason = None if not last else "stop" if len(tokens) > len(script) else "length"
            prompt_scores = _scores(sequence.prompt_token_ids[1:], sampling.prompt_logprobs) if start == 0 else None
            yield EngineCoreOutput(id, step, reason, NUM_CACHED_TOKENS, _scores(step, sampling.logprobs), prompt_scores)


def _scores(tokens, top):
    return None if top is None else [TokenLogprobs(token, -1.0, 1, [token] * top, [-1.0] * top) for token in tokens]


def write_deepseek_text_files(folder, version="v4", **config):
    """All that chats need of a DeepSeek checkpoint."""
    write_deepseek_tokenizer(folder, version)
    (folder / "config.json").write_text(json.dumps({"model_type": f"deepseek_{version.replace('.', '')}"} | config))
    return folder


def parse_named_events(response):
    """The events of a stream in which each is named after its type."""
    blocks = [block.split("\n") for block in response.text.split("\n\n") if block]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    return events


@contextmanager
def run_scripted_server(folder, max_model_len=16384, vocab_size=VOCAB_SIZE, **template_defaults):
    """`folder` needs `config.json` and a tokenizer, but no weights."""
    encoder = PromptEncoder(EngineConfig(model=str(folder)), folder)
    factory = InputProcessor(EngineLimits(vocab_size, max_model_len, 20, ()), encoder.tokenizer, 0)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = ScriptedServer(encoder.tokenizer, f"http://127.0.0.1:{listener.getsockname()[1]}")
    server.service = ApiService([MODEL], encoder, factory, {}, template_defaults)
    engine = AsyncEngineClient(server, _IDLE)
    http = uvicorn.Server(uvicorn.Config(create_app(server.service, engine, bytes), lifespan="off", log_config=None))

    async def run():
        await engine.connect()
        listening = asyncio.create_task(engine.run_output_handler())
        await http.serve([listener])
        listening.cancel()

    serving = threading.Thread(target=lambda: asyncio.run(run()), daemon=True)
    serving.start()
    threading.Thread(target=server.work, daemon=True).start()
    try:
        with server.http:
            yield server
    finally:
        http.should_exit = http.force_exit = True
        serving.join()
        server.channel.close()
