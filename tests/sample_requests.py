"""One conversation with a tool call and its result, as a line of each provider's batch file."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 4}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Rain?", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO, RESULT = {"city": "Oslo"}, '{"sky": "grey"}'
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Oslo?"},
    {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]},
    {"role": "tool", "content": RESULT, "tool_call_id": "c1"},
    {"role": "user", "content": "And Rome?"},
]
OPTIONS = {"max_tokens": 90, "temperature": 0.5, "top_p": 0.9, "tools": TOOLS, "tool_choice": "required"}

RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "c1", "output": RESULT},
        {"role": "user", "content": "And Rome?"},
    ],
    "model": "m",
    "max_output_tokens": 90,
    "temperature": 0.5,
    "top_p": 0.9,
    "store": False,
    "tools": [{"type": "function", **FUNCTION, "strict": True}],
    "tool_choice": "required",
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "Oslo?"},
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "Looking."},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": OSLO},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": RESULT}]},
                {"type": "text", "text": "And Rome?"},
            ],
        },
    ],
    "model": "m",
    "max_tokens": 90,
    "temperature": 0.5,
    "top_p": 0.9,
    "tool_choice": {"type": "any"},
    "tools": [{"name": "weather", "description": "Rain?", "input_schema": SCHEMA}],
}
CONVERSE = {
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "messages": [
        {"role": "user", "content": [{"text": "Oslo?"}]},
        {
            "role": "assistant",
            "content": [
                {"text": "Looking."},
                {"toolUse": {"toolUseId": "c1", "name": "weather", "input": OSLO}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"toolResult": {"toolUseId": "c1", "content": [{"json": {"sky": "grey"}}]}},
                {"text": "And Rome?"},
            ],
        },
    ],
    "inferenceConfig": {"maxTokens": 90, "temperature": 0.5, "topP": 0.9},
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "weather", "description": "Rain?", "inputSchema": {"json": SCHEMA}}}],
        "toolChoice": {"any": {}},
    },
}
GEMINI_SCHEMA = {
    "type": "OBJECT",
    "properties": {"city": {"type": "STRING", "max_length": "4"}},
    "required": ["city"],
}
GEMINI = {
    "system_instruction": {"parts": [{"text": "Be brief."}]},
    "contents": [
        {"parts": {"text": "Oslo?"}},
        {
            "role": "model",
            "parts": [{"text": "Looking."}, {"functionCall": {"id": "c1", "name": "weather", "args": OSLO}}],
        },
        {"role": "user", "parts": [{"functionResponse": {"id": "c1", "response": {"sky": "grey"}}}]},
        {"role": "user", "parts": [{"text": "And Rome?"}]},
    ],
    "generationConfig": {"maxOutputTokens": 90, "temperature": 0.5, "top_p": 0.9},
    "tools": [{"functionDeclarations": [FUNCTION | {"parameters": GEMINI_SCHEMA}]}],
    "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
    "safetySettings": [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_NONE"}],
}
CHAT = {"messages": MESSAGES, **OPTIONS}

LINES = {
    "openai": {"custom_id": "id-7", "method": "POST", "url": "/v1/chat/completions", "body": CHAT},
    "azure": {"custom_id": "id-7", "url": "/chat/completions", "body": CHAT},
    "mistral": {"custom_id": "id-7", "body": CHAT | {"tool_choice": "any"}},
    "responses": {"custom_id": "id-7", "url": "/v1/responses", "body": RESPONSES},
    "anthropic": {"custom_id": "id-7", "params": ANTHROPIC},
    "vertex claude": {"custom_id": "id-7", "request": ANTHROPIC | {"anthropic_version": "vertex-2023-10-16"}},
    "bedrock claude": {
        "recordId": "id-7",
        "modelInput": ANTHROPIC | {"anthropic_version": "bedrock-2023-05-31"},
    },
    "bedrock converse": {"recordId": "id-7", "modelInput": CONVERSE},
    "bedrock openai": {"recordId": "id-7", "modelInput": CHAT},
    "gemini": {"key": "id-7", "request": GEMINI},
}
