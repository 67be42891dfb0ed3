"""The input items of OpenAI's Responses API."""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from rorqual.server.api.base.content import CommonPart, RefusalPart
from rorqual.server.api.base.objects import ApiObject, FailFastList, TaggedUnion
from rorqual.server.api.base.thinking import ReasoningConfig
from rorqual.server.api.responses.tools import ResponsesTool, ToolReference
from rorqual.text.chat.conversation import Json, to_json

ENCRYPTED_PLACEHOLDER = "[Unsupported Encrypted Content]"
# OpenAI's servers encrypt content as Fernet tokens, which look like this.
_CIPHERTEXT_PATTERN = re.compile(r"gAAAAA[\w=-]+")

_UNSUPPORTED_ITEMS = {
    "item_reference": 'nothing is stored, so send the item itself, as clients do when "store" is false',
    "compaction_trigger": "the server never edits a conversation, so compact it in the client",
}


class ReasoningText(ApiObject):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class EncryptedContent(ApiObject):
    """Codex labels the task that one agent gives another as encrypted, although only OpenAI's servers encrypt it."""

    type: Literal["encrypted_content"]
    encrypted_content: str

    @property
    def text(self) -> str:
        is_encrypted = _CIPHERTEXT_PATTERN.fullmatch(self.encrypted_content)
        return ENCRYPTED_PLACEHOLDER if is_encrypted else self.encrypted_content


Content = str | FailFastList[TaggedUnion[CommonPart | RefusalPart | ReasoningText | EncryptedContent]]


class MessageItem(ApiObject):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class AgentMessageItem(ApiObject):
    """A message from one agent to another, such as a sub-agent's result."""

    type: Literal["agent_message"]
    author: str
    recipient: str
    content: Content


class ReasoningItem(ApiObject):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""
    encrypted_content: str = ""


class ToolCallItem(ApiObject):
    """An earlier tool call. A function call has `arguments`, and a custom tool call has `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: str = ""

    def get_arguments(self) -> Any:
        return self.arguments if self.type == "function_call" else to_json({"input": self.input})


class ToolOutputItem(ApiObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""  # Codex also sends outputs that answer no call.
    output: Content = ""


class BuiltinCallItem(ApiObject):
    """An earlier call of a built-in tool. Its type decides which field holds its arguments."""

    type: Literal["tool_search_call", "shell_call", "local_shell_call", "apply_patch_call"]
    call_id: str = ""
    execution: str = "client"
    environment: Json = {}
    arguments: Any = {}
    action: Json = {}
    operation: Json = {}

    @property
    def is_hosted(self) -> bool:
        return self.execution != "client" or self.environment.get("type", "local") != "local"

    def get_arguments(self) -> Any:
        """Returns the arguments as the model wrote them, without the defaults that a client or the server has added."""
        if self.type == "tool_search_call":
            return self.arguments
        if self.type == "apply_patch_call":
            return self.operation
        return {key: value for key, value in self.action.items() if key != "type" and value not in (None, {})}


class BuiltinOutputItem(ApiObject):
    type: Literal["shell_call_output", "local_shell_call_output", "apply_patch_call_output"]
    call_id: str = ""
    id: str = ""  # The output of `local_shell` has its call's id here.
    status: str = ""
    output: str | FailFastList[Json] = ""

    @property
    def text(self) -> str:
        if self.type == "apply_patch_call_output":
            return "\n".join(filter(None, [self.status, str(self.output)]))
        return self.output if isinstance(self.output, str) else to_json(self.output)


class AddedToolsItem(ApiObject):
    """Tools that can be called from this point of the conversation on."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    execution: str = "client"
    tools: FailFastList[ResponsesTool] = []


class ToolEntry(ApiObject):
    """Defines a tool, or names one that is defined already."""

    definition: ResponsesTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(ApiObject):
    add: FailFastList[ToolEntry] = []
    remove: FailFastList[ToolReference] = []
    replace: FailFastList[ToolEntry] | None = None


class ConfigurationUpdateItem(ApiObject):
    """Changes settings from this point of the conversation on."""

    type: Literal["configuration_update"]
    reasoning: ReasoningConfig = ReasoningConfig()
    text: Json = {}
    tools: ToolUpdate = ToolUpdate()


class CompactionItem(ApiObject):
    """The encrypted summary with which OpenAI's servers have replaced the start of a conversation."""

    type: Literal["compaction", "compaction_summary", "context_compaction"]
    encrypted_content: str = ""


class HostedItem(ApiObject):
    """A record of what OpenAI's servers did in an earlier turn. It is left out, as their tools are."""

    type: Literal[
        "clock_call",
        "clock_call_output",
        "code_interpreter_call",
        "computer_call",
        "computer_call_output",
        "current_time_reminder",
        "file_search_call",
        "image_generation_call",
        "mcp_approval_request",
        "mcp_approval_response",
        "mcp_call",
        "mcp_list_tools",
        "multi_agent_call",
        "multi_agent_call_output",
        "program",
        "program_output",
        "reasoning_deadline",
        "video_metadata_call",
        "video_metadata_call_output",
        "video_read_call",
        "video_read_call_output",
        "web_search_call",
    ]


def _check_item_type(item: Any) -> Any:
    """Marks an item that has no `type` as a message, and explains why the known unsupported items are rejected."""
    if not isinstance(item, dict):
        return item
    item_type = item.get("type") or "message"
    if isinstance(item_type, str) and item_type in _UNSUPPORTED_ITEMS:
        raise ValueError(f"{item_type} is not supported: {_UNSUPPORTED_ITEMS[item_type]}")
    return item | {"type": item_type}


InputItem = Annotated[
    TaggedUnion[
        MessageItem
        | AgentMessageItem
        | ReasoningItem
        | ToolCallItem
        | ToolOutputItem
        | BuiltinCallItem
        | BuiltinOutputItem
        | AddedToolsItem
        | ConfigurationUpdateItem
        | CompactionItem
        | HostedItem
    ],
    BeforeValidator(_check_item_type),
]
