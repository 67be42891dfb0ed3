"""The formats in which models write tool calls, with a streaming parser and a grammar for each."""
