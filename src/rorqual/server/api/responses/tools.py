"""The tools and the tool choices of OpenAI's Responses API.

The model sees every tool that the client runs as a function. A tool that only OpenAI's servers could run is left out.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from rorqual.server.api.base.objects import ApiObject, FailFastList, VerbatimObject
from rorqual.server.api.base.unknown_fields import IgnoredNameLog
from rorqual.server.api.openai.messages import FunctionDefinition
from rorqual.server.api.responses.builtin_tools import (
    ApplyPatchTool,
    BuiltinTool,
    LocalShellTool,
    ShellTool,
    ToolSearchTool,
)
from rorqual.text.chat.conversation import Json, qualify_tool_name

_CLIENT_TOOL_TYPES = ["function", "custom", "namespace", "tool_search", "shell", "local_shell", "apply_patch"]
_hosted_tool_log = IgnoredNameLog("Leaving out the tool of type '%s', which this server cannot run")


class FunctionTool(FunctionDefinition):
    type: Literal["function"]

    def to_function(self) -> Json:
        """Returns the function definition that the model sees, with its keys in the client's order."""
        return {
            key: value
            for key, value in self.raw.items()
            if key in FunctionDefinition.model_fields and value is not None
        }


class CustomToolFormat(ApiObject):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(VerbatimObject):
    """A tool whose input is free text. The model sees it as a function with one string parameter."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomToolFormat = CustomToolFormat(type="text")

    def to_function(self) -> Json:
        """Returns the function definition that the model sees.

        A grammar is described in it. A regex is also enforced in a required or named call, but a Lark grammar never is:
        its last terminal could swallow the start of the call's closing tag.
        """
        description = self.description
        input_schema = {"type": "string"}
        if self.format.type == "grammar":
            description += f"\n\nThe input follows this {self.format.syntax} grammar:\n{self.format.definition}"
            if self.format.syntax == "regex":
                input_schema["pattern"] = f"^(?:{self.format.definition})$"
        parameters = {"type": "object", "properties": {"input": input_schema}, "required": ["input"]}
        return {"name": self.name, "description": description, "parameters": parameters}


class HostedTool(VerbatimObject):
    """A tool of any other type, such as `web_search`. It is left out of the prompt and of the response's `tools`."""

    type: str = Field(json_schema_extra={"not": {"enum": [*_CLIENT_TOOL_TYPES]}})


class NamespaceTool(VerbatimObject):
    """A named group of tools. The model sees the namespace's name before each tool's own."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: FailFastList["ResponsesTool"]


def _get_tool_tag(tool: Any) -> str:
    tool_type = tool.get("type") if isinstance(tool, dict) else None
    return str(tool_type) if tool_type in _CLIENT_TOOL_TYPES else "hosted"


ResponsesTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[ToolSearchTool, Tag("tool_search")]
    | Annotated[ShellTool, Tag("shell")]
    | Annotated[LocalShellTool, Tag("local_shell")]
    | Annotated[ApplyPatchTool, Tag("apply_patch")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_get_tool_tag),
]
NamespaceTool.model_rebuild()


class CallableTool(NamedTuple):
    """A tool that the model may call, with the namespace that it is in."""

    definition: FunctionTool | CustomTool | BuiltinTool
    namespace: NamespaceTool | None = None

    def get_name(self, separator: str) -> str:
        """Returns the name that the model sees."""
        return qualify_tool_name(self.namespace.name if self.namespace else "", self.definition.name, separator)

    def to_chat_tool(self, separator: str) -> Json:
        function = self.definition.to_function() | {"name": self.get_name(separator)}
        if self.namespace and self.namespace.description:
            function["description"] = f"{self.namespace.description}\n{function.get('description', '')}"
        return {"function": function}


def is_hosted(tool: ResponsesTool) -> bool:
    return isinstance(tool, HostedTool) or (isinstance(tool, BuiltinTool) and tool.is_hosted)


def iter_callable_tools(tools: Iterable[ResponsesTool]) -> Iterator[CallableTool]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            yield from _iter_members(tool)
        elif isinstance(tool, HostedTool) or is_hosted(tool):
            _hosted_tool_log.record(tool.type)
        else:
            yield CallableTool(tool)


def _iter_members(namespace: NamespaceTool) -> Iterator[CallableTool]:
    for member in namespace.tools:
        if isinstance(member, FunctionTool | CustomTool):
            yield CallableTool(member, namespace)
        else:
            _hosted_tool_log.record(member.type)


class ToolReference(VerbatimObject):
    """Names a tool or a namespace. Any other type of tool is named by its type alone."""

    type: str
    name: str = ""
    namespace: str = ""

    def get_name(self, separator: str) -> str:
        """Returns the name under which the model would see the tool."""
        if self.type in ("function", "custom"):
            return qualify_tool_name(self.namespace, self.name, separator)
        return self.type


class AllowedToolNames(VerbatimObject):
    """A `tool_choice` that shows the model every tool, but lets it call only some."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FailFastList[ToolReference]
