"""A reply as the items and events of OpenAI's Responses API."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import msgspec

from rorqual.frontend.output_processor import Choice, Reply
from rorqual.server.api.base import Answer, Verbatim, new_id, seal
from rorqual.server.api.responses.request import CustomTool, ResponsesBody
from rorqual.server.http.encoding import encode
from rorqual.server.http.errors import ErrorResponse
from rorqual.text.chat.conversation import Json, arguments_of
from rorqual.text.chat.output_parser import Part, merge_parts


class ResponsesAnswer(Answer):
    """A whole response is what the events would add up to."""

    id_prefix, keep_alive = "resp_", b": waiting\n\n"
    body: ResponsesBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        [self._choice] = self.requests[0].choices
        self._tools = {name: (namespace, tool) for name, namespace, tool in self.body.callable_tools()}
        self._numbers = count()
        self._items: list[Json] = []  # the finished ones
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open one
        self._scores: list[msgspec.Raw] = []  # of its tokens
        self._calls = 0  # that have begun

    def whole(self) -> Iterator[bytes]:
        self.events(self._choice, self._choice.reply)
        yield encode(self._finished())

    def events(self, choice: Choice, new: Reply) -> list[Json]:
        events = self._beginning()
        self._note(choice, new)
        scores: dict[int, list[msgspec.Raw]] = {}  # Calls divide the content into messages, each with its own scores.
        for calls, at in new.content_logprobs:
            scores.setdefault(calls, []).append(self._position(at))
        for part in merge_parts(new.parts):
            self._calls += part.kind == "name"
            events += self._add(part, scores.pop(self._calls, []) if part.kind == "content" else [])
        return events + (self._close(new.finish_reason == "stop") if new.finish_reason else [])

    def last_events(self) -> list[Json]:
        response = self._finished()
        return [self._event(response["status"], response=response)]

    def failure(self, error: ErrorResponse) -> list[Json]:
        cause = {"code": "server_error" if error.status_code >= 500 else "invalid_prompt", "message": error.message}
        return [*self._beginning(), self._event("failed", response=self._response("failed") | {"error": cause})]

    def _beginning(self) -> list[Json]:
        stages = () if self._started else ("created", "in_progress")
        return [self._event(stage, response=self._response("in_progress")) for stage in stages]

    def _add(self, part: Part, scores: list[msgspec.Raw]) -> list[Json]:
        if part.kind == "end":
            return self._close()
        if part.kind == "name":
            namespace, tool = self._tools.get(part.text, (None, None))
            kind, field = (
                ("custom_tool_call", "input") if isinstance(tool, CustomTool) else ("function_call", "arguments")
            )
            call = {"id": new_id("fc_"), "type": kind, "call_id": new_id("call_"), field: ""}
            return self._begin(
                call | ({"namespace": namespace.name, "name": tool.name} if namespace and tool else {"name": part.text})
            )
        events, kind = [], self._open["type"] if self._open else ""
        if part.kind == "reasoning" and kind != "reasoning":
            events = self._begin({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []})
        elif part.kind == "content" and kind != "message":
            events = self._begin({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []})
        self._pieces.append(part.text)
        if part.kind == "reasoning":
            events.append(self._about("reasoning_text.delta", content_index=0, delta=part.text))
        elif part.kind == "content":
            self._scores += scores
            events.append(self._about("output_text.delta", content_index=0, delta=part.text, logprobs=scores))
        elif kind == "function_call":  # a custom tool's input is known only once its JSON is whole
            events.append(self._about("function_call_arguments.delta", delta=part.text))
        return events

    def _begin(self, item: Json) -> list[Json]:
        events = self._close()
        self._open, self._pieces, self._scores = item | {"status": "in_progress"}, [], []
        events.append(self._event("output_item.added", output_index=len(self._items), item=self._open))
        if "content" in item:
            events.append(self._about("content_part.added", content_index=0, part=self._content(item, "")))
        return events

    def _close(self, complete: bool = True) -> list[Json]:
        if self._open is None:
            return []
        item, text = self._open | {"status": "completed" if complete else "incomplete"}, "".join(self._pieces)
        if "content" in item:
            [part] = item["content"] = [self._content(item, text)]
            scores = {"logprobs": self._scores} if item["type"] == "message" else {}
            events = [self._about(f"{part['type']}.done", content_index=0, text=text, **scores)]
            events.append(self._about("content_part.done", content_index=0, part=part))
            if item["type"] == "reasoning" and "reasoning.encrypted_content" in self.body.include:
                item["encrypted_content"] = seal(text)
        elif not complete:  # Codex runs every call whose item is done
            self._open = None
            return []
        elif item["type"] == "function_call":
            item["arguments"] = text
            events = [self._about("function_call_arguments.done", arguments=text, name=item["name"])]
        else:
            given = arguments_of({"function": {"arguments": text}}).get("input")
            item["input"] = given if isinstance(given, str) else text
            events = [self._about("custom_tool_call_input.delta", delta=item["input"])]
            events.append(self._about("custom_tool_call_input.done", input=item["input"]))
        events.append(self._event("output_item.done", output_index=len(self._items), item=item))
        self._items.append(item)
        self._open = None
        return events

    def _content(self, item: Json, text: str) -> Json:
        if item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._scores[:]}

    def _about(self, kind: str, **content: Any) -> Json:
        """An event of the open item."""
        assert self._open is not None
        return self._event(kind, item_id=self._open["id"], output_index=len(self._items), **content)

    def _event(self, kind: str, **content: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **content}

    def _finished(self) -> Json:
        cut_off = self._choice.reply.finish_reason == "length"
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._output_tokens,
        }
        details = {"reason": "max_output_tokens"} if cut_off else None
        return self._response("incomplete" if cut_off else "completed") | {
            "usage": usage,
            "incomplete_details": details,
        }

    def _response(self, status: str) -> Json:
        body, params = self.body, self.requests[0].params
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": self._items[:],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **body.model_dump(include=repeated, by_alias=True),
            "tools": [tool.given for tool in body.tools if isinstance(tool, Verbatim)],
            "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.given,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": params.logprobs or 0,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }
