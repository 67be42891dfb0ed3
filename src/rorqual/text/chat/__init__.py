"""Renders conversations as prompts, and splits a chat's output into reasoning, content and tool calls."""
