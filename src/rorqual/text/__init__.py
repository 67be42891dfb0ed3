"""Converts between text and tokens: the tokenizer, chat formats, tool calls, grammars and stop strings.

Nothing in this package imports torch.
"""
