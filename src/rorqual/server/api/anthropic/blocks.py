"""The messages and content blocks of Anthropic's Messages API."""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

from typing import Any, Literal, Self

from pydantic import model_validator

from rorqual.server.api.anthropic.tools import AnthropicTool
from rorqual.server.api.base.content import CommonPart, TextPart, join_text
from rorqual.server.api.base.objects import ApiObject, FailFastList, TaggedUnion
from rorqual.server.api.base.thinking import EffortConfig
from rorqual.text.chat.conversation import Json, to_json


class SearchResultBlock(ApiObject):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: FailFastList[TaggedUnion[CommonPart]] = []

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.title, self.source, join_text(self.content)]))


class BrowserStateBlock(ApiObject):
    type: Literal["browser_state"]
    tabs: FailFastList[Json] = []
    state_changes: FailFastList[Json] = []

    @property
    def text(self) -> str:
        return to_json({"tabs": self.tabs, "state_changes": self.state_changes})


class ToolReferenceBlock(ApiObject):
    """A tool that a tool search has found. The prompt describes it at this point."""

    type: Literal["tool_reference"]
    tool_name: str


class ToolName(ApiObject):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(ApiObject):
    type: Literal["tool_definition"]
    definition: AnthropicTool


class McpToolName(ApiObject):
    """A tool on an MCP server that only Anthropic's servers connect to. It is left out."""

    type: Literal["mcp_tool_reference", "mcp_toolset_reference"]


class ToolChangeBlock(ApiObject):
    """Offers a tool from this point of the conversation on, or withdraws it."""

    type: Literal["tool_addition", "tool_removal"]
    tool: TaggedUnion[ToolName | ToolDefinition | McpToolName]


class CompactionBlock(ApiObject):
    """The summary with which Anthropic's servers have replaced the start of a conversation."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: FailFastList[ToolChangeBlock] = []

    @property
    def text(self) -> str:
        return self.content


class ThinkingBlock(ApiObject):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(ApiObject):
    type: Literal["tool_use"]
    id: str
    name: str = ""
    input: Any = {}  # Clients send back even arguments that they could not parse, as a string.


_TextualBlock = CommonPart | SearchResultBlock | BrowserStateBlock


class ToolResultBlock(ApiObject):
    """The result of a call. No prompt format has a place for its `is_error`, so its text must tell of a failure."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | FailFastList[TaggedUnion[_TextualBlock | ToolReferenceBlock]] = ""


class HostedBlock(ApiObject):
    """A record of what Anthropic's servers did in an earlier turn. It is left out, as their tools are."""

    type: Literal[
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "advisor_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "mcp_tool_use",
        "mcp_tool_result",
        "mcp_tool_listing",
        "fallback",
    ]


_Block = (
    _TextualBlock
    | ToolReferenceBlock
    | ToolChangeBlock
    | CompactionBlock
    | ThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
    | HostedBlock
)


class AnthropicMessage(ApiObject):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[TaggedUnion[_Block]] = []
    output_config: EffortConfig = EffortConfig()

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        # A system message may only change a setting.
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("its content is missing")
        return self

    @property
    def blocks(self) -> list[Any]:
        """The blocks that reach the prompt."""
        if isinstance(self.content, str):
            return [TextPart(type="text", text=self.content)]
        return [block for block in self.content if not isinstance(block, HostedBlock)]
