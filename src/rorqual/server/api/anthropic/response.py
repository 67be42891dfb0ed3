"""A reply as Anthropic's blocks and events."""

from collections.abc import Iterator
from typing import Any

import msgspec

from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor
from rorqual.server.api.anthropic.request import AnthropicMessagesRequest
from rorqual.server.api.base.reasoning import encode_reasoning
from rorqual.server.api.base.response import ResponseBuilder, random_id
from rorqual.server.http.encoding import encode_json
from rorqual.server.http.errors import ErrorResponse
from rorqual.text.chat.conversation import Json
from rorqual.text.chat.output_parser import OutputPart, merge_parts


class AnthropicResponseBuilder(ResponseBuilder):
    """A whole message is what the events would add up to."""

    id_prefix, keep_alive_event = "msg_", b'event: ping\ndata: {"type": "ping"}\n\n'
    api_request: AnthropicMessagesRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        [self._choice] = self.engine_requests[0].choices
        self._finished_blocks: list[Json] = []  # the finished ones
        self._open_block: Json | None = None
        self._open_text: list[str] = []  # of the open one
        self._num_blocks = 0  # of blocks that have begun

    def encode_full_response(self) -> Iterator[bytes]:
        self.build_events(self._choice, self._choice.output)
        yield encode_json(self._build_empty_message() | self._build_stop_fields() | {"content": self._finished_blocks})

    def build_events(self, choice: OutputProcessor, new: ChoiceOutput) -> list[Json]:
        events: list[Json] = (
            [] if self._started_choices else [{"type": "message_start", "message": self._build_empty_message()}]
        )
        self._record_output(choice, new)
        for part in merge_parts(new.parts):
            events += self._add_part(part)
        if new.finish_reason:
            events += self._finish_block()
        return events

    def build_final_events(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._build_stop_fields(), "usage": self._build_usage()},
            {"type": "message_stop"},
        ]

    def build_error_events(self, error: ErrorResponse) -> list[Json]:
        return [error.anthropic_body]

    @property
    def _hides_thinking(self) -> bool:
        return self.api_request.thinking is not None and self.api_request.thinking.display == "omitted"

    def _add_part(self, part: OutputPart) -> list[Json]:
        events: list[Json]
        match part.kind:
            case "name":
                return self._start_block(
                    {"type": "tool_use", "id": random_id("toolu_"), "name": part.text, "input": {}}
                )
            case "end":
                return self._finish_block(is_call_complete=True)
            case "arguments":
                events, delta = [], {"type": "input_json_delta", "partial_json": part.text}
            case kind:
                name = "thinking" if kind == "reasoning" else "text"
                events = []
                if not self._open_block or self._open_block["type"] != name:
                    events = self._start_block(
                        {"type": name, name: ""} | ({"signature": ""} if kind == "reasoning" else {})
                    )
                delta = {"type": f"{name}_delta", name: part.text}
        self._open_text.append(part.text)
        return (
            events
            if part.kind == "reasoning" and self._hides_thinking
            else [*events, self._build_block_event("delta", delta=delta)]
        )

    def _start_block(self, block: Json) -> list[Json]:
        events = self._finish_block()
        self._open_block, self._open_text, self._num_blocks = block, [], self._num_blocks + 1
        return [*events, self._build_block_event("start", content_block=block)]

    def _finish_block(self, is_call_complete: bool = False) -> list[Json]:
        block, text, events = self._open_block, "".join(self._open_text), []
        if block is None:
            return []
        if block["type"] == "thinking":
            # Clients send a block back as it came, so hidden thinking travels in its signature.
            signature = encode_reasoning(text) if self._hides_thinking else self._id
            self._finished_blocks.append(
                block | {"thinking": "" if self._hides_thinking else text, "signature": signature}
            )
            events.append(self._build_block_event("delta", delta={"type": "signature_delta", "signature": signature}))
        elif block["type"] == "text":
            self._finished_blocks.append(block | {"text": text})
        elif is_call_complete:
            self._finished_blocks.append(block | {"input": msgspec.Raw(text)})
        self._open_block = None
        return [*events, self._build_block_event("stop")]

    def _build_block_event(self, stage: str, **content: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": self._num_blocks - 1, **content}

    def _build_empty_message(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model_name, "content": []}
        return head | {"stop_reason": None, "stop_sequence": None, "usage": self._build_usage()}

    def _build_stop_fields(self) -> Json:
        reply, room = self._choice.output, self._choice.sequence.sampling_params.max_tokens
        sequence = reply.stop_reason if isinstance(reply.stop_reason, str) else None
        if reply.finish_reason == "length":
            full = len(reply.token_ids) == room < self.api_request.max_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        else:
            reason = "stop_sequence" if sequence else "tool_use" if reply.has_tool_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _build_usage(self) -> Json:
        """Anthropic's three counts of input add up to the prompt."""
        cached = {"cache_read_input_tokens": self._num_cached_tokens, "cache_creation_input_tokens": 0}
        return {
            "input_tokens": self._num_prompt_tokens - self._num_cached_tokens,
            "output_tokens": self._num_output_tokens,
            **cached,
        }
