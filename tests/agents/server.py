"""A scripted DeepSeek server with the real scheduler and prefix cache, which logs every request that it gets."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from rorqual.config import EngineConfig
from rorqual.models.loader import ModelLoader
from rorqual.runner.resolved_config import resolve_config
from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.output import ChunkOutput
from rorqual.scheduler.scheduler import Scheduler
from tests.support.checkpoints import write_config
from tests.support.released import RELEASED_CONFIGS
from tests.support.scripted import ScriptedServer, fake_logprobs, run_scripted_server
from tests.support.tokenizers import EOS, render_dsml_calls, write_deepseek_tokenizer

REASONING = "Let me think."  # Every reply starts with this, unless thinking is off.

_NUM_PAGES = 20_000  # No test evicts a prefix from this many.


@dataclass
class Reply:
    """What the model says. Each call is a name and its arguments, and a name may have the form NAMESPACE::NAME."""

    content: str = ""
    calls: list = field(default_factory=list)


@dataclass
class Exchange:
    """One HTTP request and its response. The last four fields are set only if the request reached the model."""

    method: str
    path: str  # It includes the query.
    headers: dict[str, str] = field(repr=False)
    body: dict | None = field(default=None, repr=False)
    status: int | None = None
    response: bytearray = field(default_factory=bytearray, repr=False)
    prompt: str | None = field(default=None, repr=False)
    prompt_token_ids: list[int] | None = field(default=None, repr=False)
    reply: Reply | None = None
    num_cached_tokens: int | None = None

    @property
    def exceeds_context(self):
        return b'"context_length_exceeded"' in self.response or b"prompt is too long" in self.response


class AgentServer(ScriptedServer):
    """Schedules each sequence as the engine does, with the cache layout of the released model.

    Only the forward pass is missing. In its place, `model(exchange)` returns the `Reply` to `exchange.prompt`.
    """

    def __init__(self, service, url, version, resolved_config):
        super().__init__(service, url)
        self.model = lambda exchange: Reply()
        self.exchanges = []
        self._version = version
        self.prefix_match_unit = resolved_config.prefix_match_unit
        kv_cache_manager = KVCacheManager(resolved_config.layout, _NUM_PAGES, self.prefix_match_unit)
        self._scheduler = Scheduler(
            kv_cache_manager,
            max_num_seqs=resolved_config.max_num_seqs,
            max_num_batched_tokens=resolved_config.max_num_batched_tokens,
        )

    def reset(self):
        """Forgets the exchanges, and empties the prefix cache."""
        self.exchanges.clear()
        self._scheduler.reset_prefix_cache(preempt_running=False)

    def create_app(self, engine):
        app = super().create_app(engine)
        lock = asyncio.Lock()

        async def logging_app(scope, receive, send):
            # Requests take turns, so that the one that reaches the model is always the last of `exchanges`.
            async with lock:
                await self._log_exchange(app, scope, receive, send)

        return logging_app

    async def _log_exchange(self, app, scope, receive, send):
        query = scope["query_string"].decode()
        exchange = Exchange(
            method=scope["method"],
            path=f"{scope['path']}?{query}" if query else scope["path"],
            headers={name.decode(): value.decode() for name, value in scope["headers"]},
        )
        self.exchanges.append(exchange)
        body = bytearray()

        async def logging_receive():
            message = await receive()
            body.extend(message.get("body", b""))
            if message["type"] == "http.request" and body and not message.get("more_body"):
                exchange.body = json.loads(body)
            return message

        async def logging_send(message):
            exchange.status = message.get("status", exchange.status)
            exchange.response.extend(message.get("body", b""))
            await send(message)

        await app(scope, logging_receive, logging_send)

    def play_request(self, request):
        exchange = self.exchanges[-1]
        exchange.prompt_token_ids = request.prompt_token_ids
        exchange.prompt = self.tokenizer.decode(request.prompt_token_ids)
        exchange.reply = self.model(exchange)
        reply_token_ids = self.tokenizer.encode(self._render_reply(exchange), add_special_tokens=False)

        for seq in request.iter_sequences():
            self._scheduler.add_sequence(seq)
            tokens = iter([*reply_token_ids, EOS])
            outputs = []
            while self._scheduler.sequences:
                [chunk] = self._scheduler.schedule().chunks
                outputs += self._scheduler.commit([_run_chunk(chunk, tokens)])
            exchange.num_cached_tokens = outputs[0].num_cached_tokens
            self.send_outputs(outputs)

    def _render_reply(self, exchange):
        text = f"{REASONING}</think>" if exchange.prompt.endswith("<think>") else ""
        text += exchange.reply.content
        if exchange.reply.calls:
            separator = "__" if self._version == "v4" else "::"
            calls = [(name.replace("::", separator), arguments) for name, arguments in exchange.reply.calls]
            text += render_dsml_calls(*calls, version=self._version)
        return text


def _run_chunk(chunk, tokens):
    """Returns what the model runner would, if it sampled the next of `tokens`."""
    token_ids = [next(tokens)] if chunk.needs_sampling else []
    return ChunkOutput(
        token_ids=token_ids,
        logprobs=fake_logprobs(token_ids, chunk.num_logprobs),
        prompt_logprobs=fake_logprobs(chunk.prompt_target_ids, chunk.num_prompt_logprobs) or [],
    )


@contextmanager
def run_agent_server(folder, max_model_len, version="v4"):
    """Yields an `AgentServer` for V4-Flash or V4.1-Flash, whose files it writes to `folder`."""
    write_deepseek_tokenizer(folder, version)
    write_config(folder, RELEASED_CONFIGS[f"{version}-flash"])
    config = EngineConfig(model=str(folder), load_format="dummy", max_model_len=max_model_len)
    loader = ModelLoader(config, folder)
    resolved_config = resolve_config(config, loader.architecture, loader.checkpoint_dtype, torch.device("cpu"))
    server_class = partial(AgentServer, version=version, resolved_config=resolved_config)
    with run_scripted_server(folder, max_model_len, server_class=server_class) as server:
        yield server
