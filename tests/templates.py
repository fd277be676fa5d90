"""Chat templates that behave like those of well-known models, and tokenizers for them."""

import re
import string

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests import tiny

# Has a default system prompt, prints any role, and ignores tools, calls and reasoning.
SMOL = tiny.CHATML

# Drops unknown roles and all but the last reply's reasoning, and knows tools.
QWEN = """
{%- if tools %}{{ '<|im_start|>system\\nTools:' }}{% for tool in tools %}{{ ' ' + tool | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role in ('system', 'user') %}
        {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
    {%- elif message.role == 'tool' %}
        {{- '<|im_start|>user\\n<tool_response>' + message.content + '</tool_response><|im_end|>\\n' }}
    {%- elif message.role == 'assistant' %}
        {%- set pieces = message.content.split('</think>') %}
        {%- set thought = message.reasoning_content or (pieces[0].split('<think>')[-1] if pieces[1:] else '') %}
        {{- '<|im_start|>assistant\\n' }}
        {%- if loop.last %}{{ '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' }}{% endif %}
        {{- pieces[-1].lstrip('\\n') }}
        {%- for call in message.tool_calls %}
            {{- '<tool_call>' + call.function.name + ' ' + call.function.arguments | tojson + '</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' + ('<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '') }}
{%- endif %}"""

# Wants user and assistant in turn and nothing else, and trims.
GEMMA = """
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {{- '<|im_start|>' + loop.cycle('user', 'model') + '\\n' + message.content | trim + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>model\\n' if add_generation_prompt }}"""

# Prints the date, writes tool results as JSON, allows one call a turn and drops the text beside it.
LLAMA = """
{{- bos_token + '<|im_start|>system\\n\\nToday: ' + strftime_now('%d %b %Y') + '\\n\\n' }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) + '\\n\\n' }}{% endfor %}
{%- if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% set messages = messages[1:] %}{% endif %}
{{- '<|im_end|>' }}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n\\n' }}
    {%- if message.tool_calls %}
        {%- if message.tool_calls[1:] %}{{ raise_exception('One call at a time') }}{% endif %}
        {{- message.tool_calls[0].function | tojson }}
    {%- elif message.role == 'tool' %}{{ message.content | tojson }}
    {%- else %}{{ message.content | trim }}
    {%- endif %}
    {{- '<|im_end|>' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n\\n' if add_generation_prompt }}"""

# Prints only some words of a schema, repeats a call's name above its result, and keeps only the last reasoning.
CHANNELS = """
{{- '<|start|>system<|message|>Date: ' + strftime_now('%Y-%m-%d') + ' Effort: ' + (effort or 'low') + '<|end|>' }}
{%- for tool in tools or [] %}
    {{- '<|start|>developer<|message|>// ' + tool.function.description + '\\ntype ' + tool.function.name + '(' }}
    {%- for key, schema in (tool.function.parameters or {}).get('properties', {}).items() %}
        {{- key + (': str' if schema.type == 'string' else ': any') }}
    {%- endfor %}
    {{- ')<|end|>' }}
{%- endfor %}
{%- set last = namespace(call=none) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set last.call = message.tool_calls[0].function %}
        {{- '<|start|>assistant to=' + last.call.name + '<|message|>' + last.call.arguments | tojson + '<|call|>' }}
    {%- elif message.role == 'tool' %}
        {{- '<|start|>functions.' + last.call.name + '<|message|>' + message.content | tojson + '<|end|>' }}
    {%- elif message.role in ('system', 'user', 'assistant') %}
        {%- if message.thinking and loop.last %}
            {{- '<|start|>assistant analysis<|message|>' + message.thinking + '<|end|>' }}
        {%- endif %}
        {{- '<|start|>' + message.role | replace('system', 'developer') + '<|message|>' + message.content + '<|end|>' }}
    {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""

# Closes no turn, as GLM, and adds a switch to a user's message unless it ends in one.
HEADERS = """
{{- bos_token }}
{%- for message in messages %}
    {{- {'user': '<|user|>', 'assistant': '<|assistant|>', 'tool': '<|observation|>'}.get(message.role, '<|system|>') }}
    {{- '\\n' + message.content }}
    {%- set adds = message.role == 'user' and enable_thinking is false %}
    {{- '/nothink' if adds and not message.content.endswith('/nothink') }}
{%- endfor %}
{{- '<|assistant|>' if add_generation_prompt }}"""

# Writes the reply's header straight after the user's text, as DeepSeek, and takes arguments only as a string.
EAGER = """
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'user' %}{{ '<|user|>' + message.content + '<|assistant|>' }}
    {%- elif message.role == 'tool' %}{{ '<|observation|>' + message.content + '<|assistant|>' }}
    {%- elif message.role == 'assistant' %}
        {{- message.content }}
        {%- for call in message.tool_calls %}
            {{- '<tool_call>' + call.function.name + call.function.arguments }}
        {%- endfor %}
        {{- '<|end|>' }}
    {%- endif %}
{%- endfor %}"""

# Obeys a switch in the system prompt and takes it out, as SmolLM3.
SWITCH = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{{- '<|im_start|>system\\nMode: ' + ('quick' if '/no_think' in system else 'slow') + '\\n' }}
{{- system.replace('/no_think', '').rstrip() or 'Be kind.' }}{{ '<|im_end|>\\n' }}
{%- for message in messages if message.role != 'system' %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""

# Prints a content only if it is a list of parts.
PARTS = SMOL.replace("{{ message.content }}", "{% for part in message.content %}{{ part.text }}{% endfor %}")

# Has no control tokens, and escapes all but ASCII.
WORDS = """
{%- for message in messages %}
    {{- '###' + message.role + ': ' + message.content | tojson(ensure_ascii=True) + '\\n' }}
{%- endfor %}
{{- '###assistant:' if add_generation_prompt }}"""

TEMPLATES = {"smol": SMOL, "qwen": QWEN, "gemma": GEMMA, "llama": LLAMA, "channels": CHANNELS, "headers": HEADERS}
TEMPLATES |= {"eager": EAGER, "switch": SWITCH, "parts": PARTS, "words": WORDS}


def _finished(backend, template):
    """With a BOS that plain encoding adds, and tags that are added tokens but not special ones."""
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    backend.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>", template or ""))))
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", backend.token_to_id("<s>"))])
    unknown = {"unk_token": "<unk>"} if backend.token_to_id("<unk>") is not None else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=template, **unknown
    )


def byte_level(template):
    return _finished(tiny.tokenizer().backend_tokenizer, template)


def sentencepiece(template, byte_fallback=True):
    """Control tokens are in the vocabulary, and the first word gets a space in front."""
    pieces = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>", "▁", *string.printable.replace(" ", ""), "▁h", "▁hi"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] if byte_fallback else []
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    model = models.BPE(vocabulary, [("▁", "h"), ("▁h", "i")], unk_token="<unk>", byte_fallback=byte_fallback)
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return _finished(backend, template)
