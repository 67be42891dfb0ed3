"""A reply as Anthropic's blocks and events."""

from collections.abc import Iterator
from typing import Any

import msgspec

from rorqual.frontend.output_processor import Choice, Reply
from rorqual.server.api.anthropic.request import MessagesBody
from rorqual.server.api.base import Answer, new_id, seal
from rorqual.server.http.encoding import encode
from rorqual.server.http.errors import ErrorResponse
from rorqual.text.chat.conversation import Json
from rorqual.text.chat.output_parser import Part, merge_parts


class MessagesAnswer(Answer):
    """A whole message is what the events would add up to."""

    id_prefix, keep_alive = "msg_", b'event: ping\ndata: {"type": "ping"}\n\n'
    body: MessagesBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        [self._choice] = self.requests[0].choices
        self._blocks: list[Json] = []  # the finished ones
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open one
        self._count = 0  # of blocks that have begun

    def whole(self) -> Iterator[bytes]:
        self.events(self._choice, self._choice.reply)
        yield encode(self._message() | self._ending() | {"content": self._blocks})

    def events(self, choice: Choice, new: Reply) -> list[Json]:
        events: list[Json] = [] if self._started else [{"type": "message_start", "message": self._message()}]
        self._note(choice, new)
        for part in merge_parts(new.parts):
            events += self._add(part)
        if new.finish_reason:
            events += self._close()
        return events

    def last_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, error: ErrorResponse) -> list[Json]:
        return [error.anthropic]

    @property
    def _hides_thinking(self) -> bool:
        return self.body.thinking is not None and self.body.thinking.display == "omitted"

    def _add(self, part: Part) -> list[Json]:
        events: list[Json]
        match part.kind:
            case "name":
                return self._begin({"type": "tool_use", "id": new_id("toolu_"), "name": part.text, "input": {}})
            case "end":
                return self._close(call_is_whole=True)
            case "arguments":
                events, delta = [], {"type": "input_json_delta", "partial_json": part.text}
            case kind:
                name = "thinking" if kind == "reasoning" else "text"
                events = []
                if not self._open or self._open["type"] != name:
                    events = self._begin({"type": name, name: ""} | ({"signature": ""} if kind == "reasoning" else {}))
                delta = {"type": f"{name}_delta", name: part.text}
        self._pieces.append(part.text)
        return (
            events
            if part.kind == "reasoning" and self._hides_thinking
            else [*events, self._event("delta", delta=delta)]
        )

    def _begin(self, block: Json) -> list[Json]:
        events = self._close()
        self._open, self._pieces, self._count = block, [], self._count + 1
        return [*events, self._event("start", content_block=block)]

    def _close(self, call_is_whole: bool = False) -> list[Json]:
        block, text, events = self._open, "".join(self._pieces), []
        if block is None:
            return []
        if block["type"] == "thinking":
            # Clients send a block back as it came, so hidden thinking travels in its signature.
            signature = seal(text) if self._hides_thinking else self._id
            self._blocks.append(block | {"thinking": "" if self._hides_thinking else text, "signature": signature})
            events.append(self._event("delta", delta={"type": "signature_delta", "signature": signature}))
        elif block["type"] == "text":
            self._blocks.append(block | {"text": text})
        elif call_is_whole:
            self._blocks.append(block | {"input": msgspec.Raw(text)})
        self._open = None
        return [*events, self._event("stop")]

    def _event(self, stage: str, **content: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": self._count - 1, **content}

    def _message(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model, "content": []}
        return head | {"stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _ending(self) -> Json:
        reply, room = self._choice.reply, self._choice.sequence.sampling.max_tokens
        sequence = reply.stop_reason if isinstance(reply.stop_reason, str) else None
        if reply.finish_reason == "length":
            full = len(reply.token_ids) == room < self.body.max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        else:
            reason = "stop_sequence" if sequence else "tool_use" if reply.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's three counts of input add up to the prompt."""
        cached = {"cache_read_input_tokens": self._cached_tokens, "cache_creation_input_tokens": 0}
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "output_tokens": self._output_tokens,
            **cached,
        }
