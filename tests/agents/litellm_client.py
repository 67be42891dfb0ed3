"""A program that uses LiteLLM. It runs in the clients' environment, and prints its results as JSON.

Its arguments are the server's base URL and LiteLLM's name for the model.
"""

import asyncio
import json
import sys

import litellm

QUESTION = "What is in a.py?"
FILE_TEXT = "print(1)"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOL = {"name": "read", "description": "Reads a file."}


def use_chat(connection, stream):
    """Makes a tool round trip, as the next two functions do in their APIs. Returns the call and the final answer."""

    def ask(messages):
        tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        response = litellm.completion(messages=messages, tools=tools, stream=stream, **connection)
        if stream:
            response = litellm.stream_chunk_builder(list(response))
        return response.choices[0].message

    messages = [{"role": "user", "content": QUESTION}]
    message = ask(messages)
    [call] = message.tool_calls
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": FILE_TEXT}]
    return call.function.name, json.loads(call.function.arguments), ask(messages).content


def use_messages(connection, stream):
    async def ask(messages):
        tools = [TOOL | {"input_schema": SCHEMA}]
        response = await litellm.anthropic.messages.acreate(
            messages=messages, tools=tools, max_tokens=1000, stream=stream, **connection
        )
        if not stream:
            return response["content"]
        return join_blocks(b"".join([chunk async for chunk in response]))

    async def converse():
        messages = [{"role": "user", "content": QUESTION}]
        blocks = await ask(messages)
        [call] = [block for block in blocks if block["type"] == "tool_use"]
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": FILE_TEXT}
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        answer = "".join(block.get("text", "") for block in await ask(messages))
        return call["name"], call["input"], answer

    return asyncio.run(converse())


def join_blocks(stream_bytes):
    """Returns the content blocks of a Messages stream."""
    lines = stream_bytes.decode().splitlines()
    blocks = []
    for event in [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            block |= {key: block.get(key, "") + text for key, text in event["delta"].items() if key != "type"}
    for block in blocks:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    return blocks


def use_responses(connection, stream):
    def ask(items):
        tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
        response = litellm.responses(input=items, tools=tools, stream=stream, **connection)
        if stream:
            *_, last_event = response
            response = last_event.response
        return response.model_dump(exclude_none=True)["output"]

    items = [{"role": "user", "content": QUESTION}]
    output = ask(items)
    [call] = [item for item in output if item["type"] == "function_call"]
    items += [*output, {"type": "function_call_output", "call_id": call["call_id"], "output": FILE_TEXT}]
    [message] = [item for item in ask(items) if item["type"] == "message"]
    return call["name"], json.loads(call["arguments"]), message["content"][0]["text"]


def name_error(connection, **request):
    """Returns the name of the exception that a chat raises."""
    try:
        response = litellm.completion(**request, **connection)
        if request.get("stream"):
            list(response)
    except Exception as error:
        return type(error).__name__
    return None


def main():
    litellm.suppress_debug_info = True
    base_url, model = sys.argv[1:]
    connection = {"api_base": base_url, "model": model, "api_key": "none"}

    round_trips = {}
    for use_api in (use_chat, use_messages, use_responses):
        for stream in (False, True):
            round_trips[f"{use_api.__name__}, {stream=}"] = use_api(connection, stream)

    short_chat = [{"role": "user", "content": QUESTION}]
    long_chat = [{"role": "user", "content": "0" * 200_000}]
    errors = {
        "long prompt": name_error(connection, messages=long_chat),
        "long prompt, streamed": name_error(connection, messages=long_chat, stream=True),
        "high token limit": name_error(connection, messages=short_chat, max_tokens=200_000),
        "bad temperature": name_error(connection, messages=short_chat, temperature=-1),
    }
    chat = litellm.completion(messages=short_chat, **connection).choices[0].message
    print(json.dumps({"chat": [chat.reasoning_content, chat.content], "round_trips": round_trips, "errors": errors}))


if __name__ == "__main__":
    main()
