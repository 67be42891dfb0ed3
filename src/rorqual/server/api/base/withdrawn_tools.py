"""Withdraws tools in the middle of a conversation.

Taking a tool out of the prompt would lose the cached prefix. The model is told instead, and a grammar keeps it from
calling the tool.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from rorqual.server.api.base.content import build_text_part
from rorqual.text.chat.conversation import Chat, Json, ToolChoice


def build_withdrawal_notice(names: Iterable[str]) -> Json:
    return build_text_part(f"These tools can no longer be called: {', '.join(names)}")


def build_restoration_notice(names: Iterable[str]) -> Json:
    return build_text_part(f"These tools can be called again: {', '.join(names)}")


def forbid_tools(chat: Chat, withdrawn_names: Collection[str]) -> Chat:
    """Returns a copy of `chat` whose tool choice excludes the withdrawn tools."""
    if not withdrawn_names:
        return chat
    names = chat.tool_choice.names
    if names is None:
        names = [function["name"] for function in chat.get_callable_functions()]

    allowed_names = [name for name in names if name not in withdrawn_names]
    if not allowed_names and chat.tool_choice.mode != "required":
        return replace(chat, tool_choice=ToolChoice("none"))
    return replace(chat, tool_choice=replace(chat.tool_choice, names=allowed_names))
