"""A tiny tokenizer with harmony's markers, and a chat template that writes turns as gpt-oss's does."""

import tiny

TEMPLATE = """<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}
{{- tools | tojson if tools }}<|end|>
{%- for message in messages -%}
    {%- if message.tool_calls -%}
        {%- if message.thinking -%}
            <|start|>assistant<|channel|>analysis<|message|>{{ message.thinking }}<|end|>
        {%- endif -%}
        {%- set call = message.tool_calls[0].function -%}
        <|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>
        {{- call.arguments | tojson }}<|call|>
    {%- else -%}
        <|start|>{{ message.role }}{{ '<|channel|>final' if message.role == 'assistant' }}<|message|>
        {{- message.content }}<|end|>
    {%- endif -%}
{%- endfor -%}
{{ '<|start|>assistant' if add_generation_prompt }}"""


def tokenizer():
    wrapper = tiny.tokenizer()
    markers = [f"<|{name}|>" for name in ("channel", "constrain", "message", "return", "call")]
    wrapper.add_tokens(markers, special_tokens=True)
    wrapper.eos_token, wrapper.chat_template = "<|return|>", TEMPLATE
    return wrapper
