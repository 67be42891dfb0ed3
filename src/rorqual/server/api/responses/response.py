"""A reply as the items and events of OpenAI's Responses API."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import msgspec

from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor
from rorqual.server.api.base.reasoning import encode_reasoning
from rorqual.server.api.base.request import VerbatimObject
from rorqual.server.api.base.response import ResponseBuilder, random_id
from rorqual.server.api.responses.request import CustomTool, ResponsesRequest
from rorqual.server.http.encoding import encode_json
from rorqual.server.http.errors import ErrorResponse
from rorqual.text.chat.conversation import Json, parse_call_arguments
from rorqual.text.chat.output_parser import OutputPart, merge_parts


class ResponsesResponseBuilder(ResponseBuilder):
    """A whole response is what the events would add up to."""

    id_prefix, keep_alive_event = "resp_", b": waiting\n\n"
    api_request: ResponsesRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        [self._choice] = self.engine_requests[0].choices
        self._tools = {name: (namespace, tool) for name, namespace, tool in self.api_request.callable_tools()}
        self._sequence_numbers = count()
        self._finished_items: list[Json] = []  # the finished ones
        self._open_item: Json | None = None
        self._open_text: list[str] = []  # of the open one
        self._open_logprobs: list[msgspec.Raw] = []  # of its tokens
        self._num_calls = 0  # that have begun

    def encode_full_response(self) -> Iterator[bytes]:
        self.build_events(self._choice, self._choice.output)
        yield encode_json(self._build_final_response())

    def build_events(self, choice: OutputProcessor, new: ChoiceOutput) -> list[Json]:
        events = self._build_opening_events()
        self._record_output(choice, new)
        scores: dict[int, list[msgspec.Raw]] = {}  # Calls divide the content into messages, each with its own scores.
        for calls, at in new.content_logprobs:
            scores.setdefault(calls, []).append(self._encode_logprobs(at))
        for part in merge_parts(new.parts):
            self._num_calls += part.kind == "name"
            events += self._add_part(part, scores.pop(self._num_calls, []) if part.kind == "content" else [])
        return events + (self._finish_item(new.finish_reason == "stop") if new.finish_reason else [])

    def build_final_events(self) -> list[Json]:
        response = self._build_final_response()
        return [self._build_event(response["status"], response=response)]

    def build_error_events(self, error: ErrorResponse) -> list[Json]:
        cause = {"code": "server_error" if error.status_code >= 500 else "invalid_prompt", "message": error.message}
        return [
            *self._build_opening_events(),
            self._build_event("failed", response=self._build_response("failed") | {"error": cause}),
        ]

    def _build_opening_events(self) -> list[Json]:
        stages = () if self._started_choices else ("created", "in_progress")
        return [self._build_event(stage, response=self._build_response("in_progress")) for stage in stages]

    def _add_part(self, part: OutputPart, scores: list[msgspec.Raw]) -> list[Json]:
        if part.kind == "end":
            return self._finish_item()
        if part.kind == "name":
            namespace, tool = self._tools.get(part.text, (None, None))
            kind, field = (
                ("custom_tool_call", "input") if isinstance(tool, CustomTool) else ("function_call", "arguments")
            )
            call = {"id": random_id("fc_"), "type": kind, "call_id": random_id("call_"), field: ""}
            return self._start_item(
                call | ({"namespace": namespace.name, "name": tool.name} if namespace and tool else {"name": part.text})
            )
        events, kind = [], self._open_item["type"] if self._open_item else ""
        if part.kind == "reasoning" and kind != "reasoning":
            events = self._start_item({"id": random_id("rs_"), "type": "reasoning", "summary": [], "content": []})
        elif part.kind == "content" and kind != "message":
            events = self._start_item({"id": random_id("msg_"), "type": "message", "role": "assistant", "content": []})
        self._open_text.append(part.text)
        if part.kind == "reasoning":
            events.append(self._build_item_event("reasoning_text.delta", content_index=0, delta=part.text))
        elif part.kind == "content":
            self._open_logprobs += scores
            events.append(
                self._build_item_event("output_text.delta", content_index=0, delta=part.text, logprobs=scores)
            )
        elif kind == "function_call":  # a custom tool's input is known only once its JSON is whole
            events.append(self._build_item_event("function_call_arguments.delta", delta=part.text))
        return events

    def _start_item(self, item: Json) -> list[Json]:
        events = self._finish_item()
        self._open_item, self._open_text, self._open_logprobs = item | {"status": "in_progress"}, [], []
        events.append(
            self._build_event("output_item.added", output_index=len(self._finished_items), item=self._open_item)
        )
        if "content" in item:
            events.append(
                self._build_item_event("content_part.added", content_index=0, part=self._build_content_part(item, ""))
            )
        return events

    def _finish_item(self, complete: bool = True) -> list[Json]:
        if self._open_item is None:
            return []
        item, text = self._open_item | {"status": "completed" if complete else "incomplete"}, "".join(self._open_text)
        if "content" in item:
            [part] = item["content"] = [self._build_content_part(item, text)]
            scores = {"logprobs": self._open_logprobs} if item["type"] == "message" else {}
            events = [self._build_item_event(f"{part['type']}.done", content_index=0, text=text, **scores)]
            events.append(self._build_item_event("content_part.done", content_index=0, part=part))
            if item["type"] == "reasoning" and "reasoning.encrypted_content" in self.api_request.include:
                item["encrypted_content"] = encode_reasoning(text)
        elif not complete:  # Codex runs every call whose item is done
            self._open_item = None
            return []
        elif item["type"] == "function_call":
            item["arguments"] = text
            events = [self._build_item_event("function_call_arguments.done", arguments=text, name=item["name"])]
        else:
            given = parse_call_arguments({"function": {"arguments": text}}).get("input")
            item["input"] = given if isinstance(given, str) else text
            events = [self._build_item_event("custom_tool_call_input.delta", delta=item["input"])]
            events.append(self._build_item_event("custom_tool_call_input.done", input=item["input"]))
        events.append(self._build_event("output_item.done", output_index=len(self._finished_items), item=item))
        self._finished_items.append(item)
        self._open_item = None
        return events

    def _build_content_part(self, item: Json, text: str) -> Json:
        if item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._open_logprobs[:]}

    def _build_item_event(self, kind: str, **content: Any) -> Json:
        """An event of the open item."""
        assert self._open_item is not None
        return self._build_event(kind, item_id=self._open_item["id"], output_index=len(self._finished_items), **content)

    def _build_event(self, kind: str, **content: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **content}

    def _build_final_response(self) -> Json:
        cut_off = self._choice.output.finish_reason == "length"
        usage = {
            "input_tokens": self._num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
        }
        details = {"reason": "max_output_tokens"} if cut_off else None
        return self._build_response("incomplete" if cut_off else "completed") | {
            "usage": usage,
            "incomplete_details": details,
        }

    def _build_response(self, status: str) -> Json:
        body, params = self.api_request, self.engine_requests[0].params
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model_name,
            "status": status,
            "output": self._finished_items[:],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **body.model_dump(include=repeated, by_alias=True),
            "tools": [tool.raw for tool in body.tools if isinstance(tool, VerbatimObject)],
            "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.raw,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": params.logprobs or 0,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }
