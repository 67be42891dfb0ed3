"""The messages, tools and tool choices of OpenAI's Chat Completions API."""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

from typing import Any, Literal

from pydantic import AliasChoices, Field

from rorqual.server.api.base.content import CommonPart, HasText, RefusalPart, TextPart, build_text_part, to_text_parts
from rorqual.server.api.base.objects import ApiObject, FailFastList, TaggedUnion, VerbatimObject
from rorqual.server.api.base.reasoning import decode_reasoning
from rorqual.text.chat import media
from rorqual.text.chat.conversation import Json


class FunctionDefinition(VerbatimObject):
    name: str
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class Tool(ApiObject):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionCall(ApiObject):
    name: str = ""
    arguments: Any = ""


class ToolCall(VerbatimObject):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    def to_call(self) -> Json:
        """Returns the call as the client sent it, with an empty name if it has none."""
        return self.raw | {"function": self.raw["function"] | {"name": self.function.name}}


class ThinkingPart(ApiObject):
    """Earlier reasoning, as gateways pass it on from Anthropic's API."""

    type: Literal["thinking", "redacted_thinking", "reasoning"]
    text: str = Field("", validation_alias=AliasChoices("thinking", "text"))
    signature: str = ""


class ToolReferencePart(ApiObject):
    """A tool that a tool search has found. A chat lists all of its tools, so the prompt shows only the name."""

    type: Literal["tool_reference"]
    text: str = Field(validation_alias=AliasChoices("tool_name", "name"))


_ContentPart = CommonPart | RefusalPart | ThinkingPart | ToolReferencePart


class ChatMessage(VerbatimObject):
    """A message in a chat. Keys that are not declared here, such as `name`, are passed to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]
    content: str | FailFastList[TaggedUnion[_ContentPart]] | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    thinking_blocks: FailFastList[ThinkingPart] = []  # This is LiteLLM's name for the reasoning.
    tool_calls: FailFastList[ToolCall] = []
    tool_call_id: str = ""
    tools: FailFastList[Tool] = []
    prefix: bool = False
    audio: Json | None = None  # An earlier spoken reply.
    function_call: None = None  # This deprecated field is declared so that any value other than null is rejected.

    def get_text_parts(self) -> list[HasText]:
        """Returns the parts of the content, apart from the assistant's reasoning."""
        if self.content and isinstance(self.content, str):
            return [TextPart(type="text", text=self.content)]
        parts = self.content if isinstance(self.content, list) else []
        return [part for part in parts if not (self.role == "assistant" and isinstance(part, ThinkingPart))]

    def to_message(self) -> Json:
        """Returns the message as the client sent it, except that its content is text and its reasoning is apart."""
        message = dict(self.raw)
        thinking_parts = self.thinking_blocks
        if isinstance(self.content, list):
            thinking_parts = thinking_parts or [part for part in self.content if isinstance(part, ThinkingPart)]
            message["content"] = to_text_parts(self.get_text_parts())

        if thinking_parts and not self.reasoning and not self.reasoning_content:
            texts = [decode_reasoning(part.signature) or part.text for part in thinking_parts]
            message["reasoning"] = "\n\n".join(filter(None, texts))
        if self.refusal:
            message["content"] = [*to_text_parts(self.get_text_parts()), build_text_part(self.refusal)]
        elif self.audio and not self.content:
            message["content"] = media.get_placeholder("audio")
        if self.tool_calls:
            message["tool_calls"] = [call.to_call() for call in self.tool_calls]
        return message


class AllowedToolList(ApiObject):
    mode: Literal["auto", "required"]
    tools: FailFastList[Tool]


class AllowedToolsChoice(ApiObject):
    """A `tool_choice` that shows the model every tool, but lets it call only some."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedToolList
