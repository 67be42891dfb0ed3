"""The tools and the tool choices of Anthropic's Messages API."""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, field_validator

from rorqual.server.api.base.objects import ApiObject, FailFastList
from rorqual.text.chat.conversation import Json, ToolChoice

# This maps the fields of an Anthropic tool to the keys of an OpenAI function definition.
_FUNCTION_KEYS = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "input_examples": "input_examples",
    "strict": "strict",
}

_STRING = {"type": "string"}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_COMMANDS_HELP = (
    "`view` shows a directory, or a file's lines within the optional view_range. `create` writes file_text. "
    "`str_replace` replaces the one occurrence of old_str with new_str. `insert` adds {} after line insert_line."
)
_FILE_PROPERTIES = {
    "path": _STRING,
    "view_range": {"type": "array", "items": {"type": "integer"}},
    "file_text": _STRING,
    "old_str": _STRING,
    "new_str": _STRING,
    "insert_line": {"type": "integer"},
}


def _define_text_editor(inserted_key: str) -> Json:
    properties = {"command": {"enum": _FILE_COMMANDS}, **_FILE_PROPERTIES, inserted_key: _STRING}
    return {
        "description": f"Reads and edits files. {_FILE_COMMANDS_HELP.format(inserted_key)}",
        "parameters": {"type": "object", "properties": properties, "required": ["command", "path"]},
    }


_BASH = {
    "description": "Runs a command in a bash session that persists between calls, or restarts that session.",
    "parameters": {"type": "object", "properties": {"command": _STRING, "restart": {"type": "boolean"}}},
}
_MEMORY = {
    "description": (
        "Keeps notes in files under /memories, which persist between conversations. Read them before starting a task. "
        f"{_FILE_COMMANDS_HELP.format('insert_text')} `delete` removes path. `rename` moves old_path to new_path."
    ),
    "parameters": {
        "type": "object",
        "properties": {
            "command": {"enum": [*_FILE_COMMANDS, "delete", "rename"]},
            **_FILE_PROPERTIES,
            "insert_text": _STRING,
            "old_path": _STRING,
            "new_path": _STRING,
        },
        "required": ["command"],
    },
}
# A client runs these tools but sends no schema for them, because Claude has learned their parameters.
_BUILTIN_DEFINITIONS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _define_text_editor("new_str"),
    "text_editor_20250124": _define_text_editor("new_str"),
    "text_editor_20250429": _define_text_editor("new_str"),
    "text_editor_20250728": _define_text_editor("insert_text"),
    "memory_20250818": _MEMORY,
}


class AnthropicCustomTool(ApiObject):
    """A tool that the client defines and runs."""

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: FailFastList[Json] = []
    strict: bool = False
    defer_loading: bool = False

    @field_validator("type", mode="before")
    @classmethod
    def _reject_other_types(cls, tool_type: Any) -> Any:
        """Rejects the tools that Anthropic's servers run, and those that need vision.

        Leaving them out would be worse: Claude Code would present the model's inventions as a web search's results.
        """
        if tool_type != "custom":
            raise ValueError(f"{tool_type!r:.60} is not supported: only text tools that the client runs are")
        return tool_type

    def to_function(self) -> Json:
        """Returns the function definition that the model sees, which has only the fields that the client sent."""
        return {key: getattr(self, field) for field, key in _FUNCTION_KEYS.items() if field in self.model_fields_set}


class AnthropicBuiltinTool(ApiObject):
    """A tool that Anthropic defines and the client runs."""

    type: Literal[tuple(_BUILTIN_DEFINITIONS)]  # type: ignore[valid-type]
    name: str
    defer_loading: bool = False

    def to_function(self) -> Json:
        return {"name": self.name, **_BUILTIN_DEFINITIONS[self.type]}


def _get_tool_tag(tool: Any) -> str:
    is_builtin = isinstance(tool, dict) and tool.get("type") in tuple(_BUILTIN_DEFINITIONS)
    return "builtin tool" if is_builtin else "custom tool"


AnthropicTool = Annotated[
    Annotated[AnthropicCustomTool, Tag("custom tool")] | Annotated[AnthropicBuiltinTool, Tag("builtin tool")],
    Discriminator(_get_tool_tag),
]


class AnthropicToolChoice(ApiObject):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False

    def to_tool_choice(self) -> ToolChoice:
        return ToolChoice("required" if self.type == "any" else self.type, parallel=not self.disable_parallel_tool_use)


class AnthropicNamedToolChoice(ApiObject):
    type: Literal["tool"]
    name: str

    def to_tool_choice(self) -> ToolChoice:
        return ToolChoice("required", names=[self.name], parallel=False)
