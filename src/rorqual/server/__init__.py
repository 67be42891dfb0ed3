"""The HTTP server, which speaks OpenAI's and Anthropic's APIs.

It does not import torch, because the engine core runs in a process of its own.
"""
