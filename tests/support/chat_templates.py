"""Small chat templates that make the same demands as those of Llama 3.x, Mistral and Gemma 2."""

import tokenizers

from tests.support.tokenizers import write_tokenizer

MARKERS = ["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]

_LIST_TOOLS = "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
# The user's messages and the assistant's text replies must alternate. Calls and results take no turn.
_CHECK_ALTERNATION = """
{%- set state = namespace(expected='user') %}
{%- for m in messages if m.role in ('user', 'assistant') and 'tool_calls' not in m %}
    {%- if m.role != state.expected %}{{ raise_exception('Roles must alternate.') }}{% endif %}
    {%- set state.expected = 'assistant' if m.role == 'user' else 'user' %}
{%- endfor %}
"""

LLAMA = (
    _LIST_TOOLS
    + """
{%- for m in messages %}
    {{- '<|turn|>' + m.role + ':' }}
    {%- if 'tool_calls' not in m %}{{ m.content }}
    {%- elif m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}
    {%- else %}
        {%- set f = m.tool_calls[0].function %}
        {{- '{"name": "' + f.name + '", "parameters": ' + f.arguments | tojson + '}' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:{% endif %}"""
)

_MISTRAL = (
    _CHECK_ALTERNATION
    + _LIST_TOOLS
    + """
{%- macro check(id) %}
    {%- if id | length != 9 or not id.isalnum() %}{{ raise_exception('An id has nine letters or digits.') }}{% endif %}
    {{- id }}
{%- endmacro %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('The system message comes first.') }}
    {%- elif m.role == 'tool' %}<|turn|>result {{ check(m.tool_call_id) }}:{{ m.content }}
    {%- elif 'tool_calls' in m %}CALLS
    {%- elif not m.content %}{{ raise_exception('A message needs content.') }}
    {%- else %}<|turn|>{{ m.role }}:{{ m.content }}
    {%- endif %}
{%- endfor %}"""
)
MISTRAL_LIST = _MISTRAL.replace(
    "CALLS",
    """[TOOL_CALLS] [
    {%- for call in m.tool_calls %}
        {{- (call.function | tojson)[:-1] + ', "id": "' + check(call.id) + '"}' + (']' if loop.last else ', ') }}
    {%- endfor %}""",
)
MISTRAL_ARGS = _MISTRAL.replace(
    "CALLS",
    """{% for call in m.tool_calls %}
        {{- '[TOOL_CALLS]' + call.function.name + '[CALL_ID]' + check(call.id) }}
        {{- '[ARGS]' + call.function.arguments | tojson }}
    {%- endfor %}""",
)

GEMMA = (
    _CHECK_ALTERNATION
    + """
{%- for m in messages %}
    {%- if m.role not in ('user', 'assistant') %}{{ raise_exception('There are only two roles.') }}{% endif %}
    {{- '<|turn|>' + m.role + ':' + m.content }}
{%- endfor %}"""
)


def write_template_model(folder, chat_template, has_marker_tokens=True):
    """Writes the text files of a model with this template. The formats' markers are special tokens, or else text."""
    write_tokenizer(folder, chat_template=chat_template)
    (folder / "config.json").write_text("{}")
    if has_marker_tokens:
        path = str(folder / "tokenizer.json")
        backend = tokenizers.Tokenizer.from_file(path)
        backend.add_special_tokens(MARKERS)
        backend.save(path)
    return folder
