"""The fields that turn thinking on or off, and that set its effort and its budget.

Each API spells them differently, and gateways pass one API's spelling on to another. Every route that takes a
conversation therefore honors all of them.
"""

# Pydantic copies mutable defaults, but ruff cannot see that these classes are pydantic models.
# ruff: noqa: RUF012

import logging
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, Field, field_validator

from rorqual.server.api.base.objects import ApiObject, SettingsObject
from rorqual.text.chat.conversation import Json

logger = logging.getLogger(__name__)

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"] | int
_TokenBudget = Annotated[int, Field(ge=0, lt=2**31)]
_Value = TypeVar("_Value")


class ThinkingConfig(SettingsObject):
    """The `thinking` field of DeepSeek's and Anthropic's APIs."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    # opencode passes its own spelling on unchanged to OpenAI-compatible servers.
    budget_tokens: _TokenBudget | None = Field(
        default=None, validation_alias=AliasChoices("budget_tokens", "budgetTokens")
    )
    effort: ReasoningEffort | None = None
    display: Any = None  # Only "omitted" has an effect, and only in Messages.


class ReasoningConfig(SettingsObject):
    """The `reasoning` field of Responses, with the keys that OpenRouter and SGLang add for chats."""

    effort: ReasoningEffort | None = Field(default=None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))
    max_tokens: _TokenBudget | None = None
    exclude: bool = False  # In a chat, this leaves the reasoning out of the answer.
    context: Any = None  # Only "all_turns" has an effect. It keeps the reasoning of earlier turns in the prompt.
    summary: Any = None  # No summary is made.


class EffortConfig(SettingsObject):
    """The part of Anthropic's `output_config` that every route honors."""

    effort: ReasoningEffort | None = None


class ThinkingFields(ApiObject):
    """The fields of a request that concern thinking."""

    thinking: ThinkingConfig = ThinkingConfig()
    enable_thinking: bool | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    reasoning_effort: ReasoningEffort | None = None
    output_config: EffortConfig = EffortConfig()
    chat_template_kwargs: Json = {}

    @field_validator("reasoning_effort", mode="before")
    @classmethod
    def _unwrap_effort(cls, value: Any) -> Any:
        """Accepts LiteLLM's form, which is the whole `reasoning` object of Responses."""
        return value.get("effort") if isinstance(value, dict) else value

    def get_effort(self) -> ReasoningEffort | None:
        """Returns the first effort that is given, unless another one turns thinking off."""
        efforts = (self.reasoning_effort, self.reasoning.effort, self.output_config.effort, self.thinking.effort)
        effort = "none" if "none" in efforts else _first_given(*efforts)
        return "max" if effort == "ultra" else effort

    def template_kwargs(self) -> Json:
        """Returns the chat template kwargs that the fields imply. The request's own kwargs take precedence."""
        own_kwargs = {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        kwargs: Json = {}
        switches = [switch for switch in (self.enable_thinking, self.reasoning.enabled) if switch is not None]
        if self.thinking.type is not None:
            switches.append(self.thinking.type != "disabled")
        has_own_switch = own_kwargs.keys() & {"thinking", "enable_thinking", "thinking_mode"}
        if switches and not has_own_switch:
            kwargs["thinking"] = all(switches)

        effort = self.get_effort()
        if effort is not None:
            kwargs["reasoning_effort"] = effort
        if self.reasoning.context == "all_turns":
            kwargs["drop_thinking"] = False
        return kwargs | own_kwargs

    def budget_kwargs(self) -> Json:
        """Returns the `SamplingParams` keywords that the fields imply."""
        budget = _first_given(self.thinking.budget_tokens, self.reasoning.max_tokens)
        return {} if budget is None else {"thinking_token_budget": budget}


@cache
def log_late_effort() -> None:
    """Warns once that an effort in the middle of a conversation has no effect.

    Prompts state the effort only at their start, and a client sends it this way in order to keep its cached prefix.
    """
    logger.warning("Ignoring a change of effort in the middle of a conversation: only the request's effort applies")


def _first_given(*values: _Value | None) -> _Value | None:
    return next((value for value in values if value is not None), None)
