"""The tools of the Responses API that a client runs, but whose calls are items of a type of their own."""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

from abc import abstractmethod
from typing import ClassVar, Literal

from rorqual.server.api.base.objects import VerbatimObject
from rorqual.text.chat.conversation import Json

_STRING = {"type": "string"}
_STRINGS = {"type": "array", "items": _STRING}
_INTEGER = {"type": "integer"}


class BuiltinTool(VerbatimObject):
    """The model sees such a tool as a function that is named after its type."""

    # A call's item has these arguments when it is announced in a stream, where it must already be well-formed.
    empty_arguments: ClassVar[Json] = {}

    type: str

    @property
    def name(self) -> str:
        return self.type

    @property
    def is_hosted(self) -> bool:
        """True if the client asks the server to run the tool."""
        return False

    @abstractmethod
    def to_function(self) -> Json:
        """Returns the function definition that the model sees."""

    @abstractmethod
    def build_call_fields(self, arguments: Json) -> Json:
        """Returns the fields that hold a call's arguments in its item, whose type is the tool's followed by `_call`."""

    def _define_function(self, description: str, properties: Json, required: list[str]) -> Json:
        """Returns a strict definition, because a client cannot even parse an item whose arguments lack their form."""
        parameters = {"type": "object", "properties": properties, "required": required}
        return {"name": self.name, "description": description, "parameters": parameters, "strict": True}


class ToolSearchTool(BuiltinTool):
    """Finds further tools, which the client returns in a `tool_search_output` item."""

    type: Literal["tool_search"]
    execution: str = "server"
    description: str = ""
    parameters: Json = {"type": "object"}

    @property
    def is_hosted(self) -> bool:
        return self.execution != "client"

    def to_function(self) -> Json:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def build_call_fields(self, arguments: Json) -> Json:
        return {"execution": "client", "arguments": arguments}


class ShellTool(BuiltinTool):
    empty_arguments: ClassVar = {"commands": []}

    type: Literal["shell"]
    environment: Json = {}

    @property
    def is_hosted(self) -> bool:
        return bool(self.environment.get("type", "local") != "local")

    def to_function(self) -> Json:
        properties = {"commands": _STRINGS, "timeout_ms": _INTEGER, "max_output_length": _INTEGER}
        return self._define_function("Runs shell commands, and returns their output.", properties, ["commands"])

    def build_call_fields(self, arguments: Json) -> Json:
        return {"action": arguments}


class LocalShellTool(BuiltinTool):
    empty_arguments: ClassVar = {"command": []}

    type: Literal["local_shell"]

    def to_function(self) -> Json:
        description = 'Runs a program, and returns its output. A command is a list such as ["bash", "-lc", "ls"].'
        properties = {"command": _STRINGS, "working_directory": _STRING, "timeout_ms": _INTEGER}
        return self._define_function(description, properties, ["command"])

    def build_call_fields(self, arguments: Json) -> Json:
        return {"action": arguments | {"type": "exec", "env": {}}}


class ApplyPatchTool(BuiltinTool):
    empty_arguments: ClassVar = {"type": "update_file", "path": "", "diff": ""}

    type: Literal["apply_patch"]

    def to_function(self) -> Json:
        description = (
            "Creates, updates or deletes one file. To create a file, start every line of diff with +. To update one, "
            "start each hunk with the line @@, and each of its lines with a space, - or +. To delete one, leave diff "
            "empty."
        )
        properties = {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": _STRING, "diff": _STRING}
        return self._define_function(description, properties, ["type", "path", "diff"])

    def build_call_fields(self, arguments: Json) -> Json:
        return {"operation": arguments}
