"""Calls are found in answers of every form, and `--tool-choice` forces valid ones from a random model."""

import json
import shutil

import jsonschema
import pytest
from tokenizers import AddedToken

import batchgen
import tiny
from api_helpers import command, jsonl, rows_of
from batchgen.core.errors import Refused
from batchgen.core.options import Prompting
from batchgen.core.records import RequestOutput, Row, SequenceOutput
from text_layer import TextLayer, allowed_tokens

CITY = {"$defs": {"city": {"enum": ["Oslo", "Róm"]}}, "properties": {"city": {"$ref": "#/$defs/city"}}}
DAYS = {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 2}, "maxItems": 2}
PARAMETERS = {
    "weather": {"type": "object", **CITY, "required": ["city"]},
    "plan": {"type": "object", "properties": {"days": DAYS, "zip": {"type": "string", "maxLength": 2}}},
    "clock": {},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": each}} for name, each in PARAMETERS.items()
]
OSLO = ("weather", '{"city": "Oslo"}')
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
# How each form's template writes a call, and how a forced answer must then begin.
FORMS = {
    "hermes": ("<tool_call>\n{{ call.function | tojson }}\n</tool_call>", '<tool_call>\n{"name": "'),
    "llama": ("{{ call.function | tojson }}", '{"name": "'),
    "mistral list": ("[TOOL_CALLS][{{ call.function | tojson }}]", "[TOOL_CALLS]"),
    "mistral args": (
        "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}",
        "[TOOL_CALLS]",
    ),
}


def template(form):
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
        f"{{% for call in m.tool_calls %}}{FORMS[form][0]}{{% endfor %}}<|end|>"
        "{% endfor %}<|start|>assistant\n"
    )


def marked_tokenizer():
    wrapper = tiny.tokenizer()
    wrapper.add_tokens([AddedToken(each, normalized=False) for each in ("<tool_call>", "</tool_call>")])
    wrapper.add_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"], special_tokens=True)
    wrapper.chat_template = template("hermes")
    return wrapper


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    return TextLayer(marked_tokenizer(), tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("caller") / "model")
    marked_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def caller(folder):
    with batchgen.Generator(folder, device="cpu") as generator:
        yield generator


def parsed(layer, answer, ended_by="eos", **options):
    """Return the text and the calls that come of a model's answer."""
    processor = layer.processor(Prompting(tools=json.dumps(TOOLS)))
    [request] = processor.process_inputs([Row(0, "hello", options)])
    tokens = layer.wrapper.encode(answer) + [tiny.EOS] * (ended_by == "eos")
    [result] = processor.process_output(RequestOutput(request, (SequenceOutput(tokens, 0.0, ended_by),)))
    return result.completion, [(call.name, call.arguments) for call in result.completions[0].tool_calls]


XML = "<tool_call>\n<function=plan>\n<parameter=days>\n[1]\n</parameter>\n<parameter=zip>\n12\n</parameter>\n"
GLM = "<tool_call>plan\n<arg_key>days</arg_key>\n<arg_value>[1]</arg_value><arg_key>zip</arg_key>"
GLM += "<arg_value>12</arg_value>\n"
DEEPSEEK = "<\uff5ctool▁{}\uff5c>".format


def deepseek(*bodies):
    calls = "\n".join(DEEPSEEK("call▁begin") + each + DEEPSEEK("call▁end") for each in bodies)
    return DEEPSEEK("calls▁begin") + calls.replace("|", DEEPSEEK("sep")) + DEEPSEEK("calls▁end")


@pytest.mark.parametrize(
    ("answer", "text", "calls"),
    [
        (
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            "Let me see.",
            [OSLO] * 2,
        ),
        (f"<tool_call>[{CALL}, {CALL}]", "", [OSLO] * 2),
        ('<tool_call>{"name": "weather", "arguments": "{\\"city\\":\\"Oslo\\"}"}</tool_call>', "", [OSLO]),
        (
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>\\ud800", "b": [1e999, 0.10]}}',
            "",
            [("f", '{"a": "</tool_call>\\ud800", "b": [1e999, 0.10]}')],
        ),
        (
            f"<tool_call>{{oops</tool_call><tool_call>{CALL}</tool_call>",
            "<tool_call>{oops</tool_call>",
            [OSLO],
        ),
        (f"{XML}</function>\n</tool_call>", "", [("plan", '{"days": [1], "zip": "12"}')]),
        ('{"name": "weather", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        (f"<|python_tag|>{CALL}; {CALL}", "", [OSLO] * 2),
        ('Now: <function=weather>{"city":"Oslo"}</function>', "Now:", [OSLO]),
        (
            f'Fine.[TOOL_CALLS] [{CALL}, {{"name": "clock", "id": "abcdefghi"}}]',
            "Fine.",
            [OSLO, ("clock", "{}")],
        ),
        ('[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]clock[ARGS]{}', "", [OSLO, ("clock", "{}")]),
        (
            f"{GLM}</tool_call><tool_call>clock</tool_call>",
            "",
            [("plan", '{"days": [1], "zip": "12"}'), ("clock", "{}")],
        ),
        (
            'So<|tool_call>call:f{a b:<|"|>x:"None"\\<|"|>,c:[-1.50,{d:true},None]}<tool_call|>',
            "So",
            [("f", r'{"a b": "x:\"None\"\\", "c": [-1.50, {"d": true}, null]}')],
        ),
        (
            r"""<|tool_call_start|>[a-b(c='it\'s "f(x=1)"', d={"e": [True]}), clock()]<|tool_call_end|>So""",
            "So",
            [("a-b", r"""{"c": "it's \"f(x=1)\"", "d": {"e": [true]}}"""), ("clock", "{}")],
        ),
        ('<function_calls>weather(city="Oslo")\nclock()</function_calls>', "", [OSLO, ("clock", "{}")]),
        (deepseek('function|weather\n```json\n{"city": "Oslo"}\n```'), "", [OSLO]),
        ("So" + deepseek('weather|{"city": "Oslo"}', "clock|{}"), "So", [OSLO, ("clock", "{}")]),
    ],
)
def test_calls_are_taken_out_of_the_text(layer, answer, text, calls):
    assert parsed(layer, answer) == (text, calls)


@pytest.mark.parametrize(
    "answer",
    [
        " It rains. ",
        '<tool_call>{"name": "weather", "arguments": {"city": "Os',
        f"<tool_call>{CALL} and so on</tool_call>",
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"a": NaN}}</tool_call>',
        XML,
        GLM,
        "<tool_call>oops</tool_call>",
        "<|tool_call>call:weather{city:Oslo}<tool_call|>",
        "<function_calls>weather('Oslo')</function_calls>",
        "<function_calls>clock() + 1</function_calls>",
        "<function_calls>clock()",
        deepseek("clock|{"),
        '{"name": "Ada", "parameters": {}}',
        '{"name": "weather"}',
        f"You could write {CALL}",
    ],
)
def test_what_is_not_a_call_stays_in_the_text(layer, answer):
    assert parsed(layer, answer) == (answer, [])


def test_without_parallel_calls_only_the_first_is_kept(layer):
    assert parsed(layer, f"<tool_call>{CALL}</tool_call>" * 2, parallel_tool_calls=False) == ("", [OSLO])


def test_a_response_template_is_read_by_transformers(tmp_path):
    wrapper = marked_tokenizer()
    call = {
        "open_pattern": r"@(?P<name>\w+)\(",
        "close": ")",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"(?P<key>\w+)=(?P<value>[^ ]+)"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    wrapper.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": call, "content": {}}}
    layer = TextLayer(wrapper, tmp_path)
    answer = "First @plan(days=[2] zip=12) then @weather(city=Oslo) done"
    assert parsed(layer, answer) == ("First\nthen\ndone", [("plan", '{"days": [2], "zip": "12"}'), OSLO])
    assert parsed(layer, "@weather(city=Os", "length") == ("@weather(city=Os", [])


@pytest.mark.parametrize("form", FORMS)
def test_a_forced_call_has_the_templates_form_and_fits_its_tool(caller, form):
    options = {
        "tools": TOOLS,
        "chat_template": template(form),
        "max_tokens": 200,
        "seed": 1,
        "temperature": 5,
    }
    [free] = caller.generate(["a"], tool_choice="required", n=24, **options)
    [named] = caller.generate(["a"], tool_choice="plan", n=8, **options)
    finished = [each for each in free.completions if each.finish_reason == "stop"]
    assert len(finished) > 12 and all(each.tool_calls and each.text == "" for each in finished)
    assert {call.name for each in finished for call in each.tool_calls} == set(PARAMETERS)
    assert [[call.name for call in each.tool_calls] for each in named.completions] == [["plan"]] * 8
    for each in (*finished, *named.completions):
        assert caller._engine.text_of(each.token_ids).startswith(FORMS[form][1])
        for call in each.tool_calls:
            jsonschema.validate(
                json.loads(call.arguments), PARAMETERS[call.name] | {"additionalProperties": False}
            )


@pytest.mark.parametrize("form", ["hermes", "llama"])
def test_a_schema_leaves_the_model_free_to_call(caller, form):
    schema = {
        "properties": {"note": {"const": 1}},
        "required": ["note"],
        "additionalProperties": False,
        "type": "object",
    }
    options = {"tools": TOOLS[2:], "chat_template": template(form), "json_schema": schema, "temperature": 50}
    [result] = caller.generate(["a"], n=24, seed=0, row_options=[{"parallel_tool_calls": False}], **options)
    assert {(each.text, len(each.tool_calls)) for each in result.completions} == {('{"note": 1}', 0), ("", 1)}


def test_a_call_follows_the_reasoning(tmp_path):
    wrapper = marked_tokenizer()
    wrapper.add_tokens(["<think>", "</think>"])
    processor = TextLayer(wrapper, tmp_path).processor(
        Prompting(tools=json.dumps(TOOLS), tool_choice="clock")
    )
    [request] = processor.process_inputs([Row(0, "hello")])
    matcher, tokens = request.matcher, wrapper.encode(f"<think>or {CALL}</think>\n\n")
    for token in tokens:
        matcher = matcher.after(token)
    while (token := allowed_tokens(matcher)[0]) != tiny.EOS:
        matcher, tokens = matcher.after(token), [*tokens, token]
    [result] = processor.process_output(
        RequestOutput(request, (SequenceOutput([*tokens, token], 0.0, "eos"),))
    )
    [each] = result.completions
    assert (each.reasoning, each.text, [call.name for call in each.tool_calls]) == (
        f"or {CALL}",
        "",
        ["clock"],
    )


def test_with_none_the_model_is_not_shown_the_tools(layer):
    assert layer.prompt("a", tools=json.dumps(TOOLS), tool_choice="none") == layer.prompt("a")
    assert layer.prompt("a", tools=json.dumps(TOOLS)) != layer.prompt("a")


def test_a_call_stays_in_the_history_of_a_conversation(caller):
    [result] = caller.generate([["a", "b"]], turns=True, tools=TOOLS[2:], tool_choice="clock")
    call = {"function": {"name": "clock", "arguments": {}}}
    chat = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "user", "content": "b"},
    ]
    turns = caller.generate([chat[:1], chat], tools=TOOLS[2:], max_tokens=1)
    assert result.prompt_tokens == sum(each.prompt_tokens for each in turns)


def test_the_column_is_there_only_in_a_job_with_tools(folder, capsys):
    flags = [jsonl([{"prompt": "a", "tools": TOOLS[2:]}, {"prompt": "b"}]), "--model", folder]
    assert command("run", *flags, "--tool-choice", "clock", "-o", "out") == 0
    called, toolless = rows_of()
    assert called["completions"][0]["tool_calls"] == [{"name": "clock", "arguments": "{}"}]
    assert "the row has no tools" in toolless["error"]
    assert command("show", "out") == 0 and "calls clock with {}" in capsys.readouterr().out
    batchgen.run(jsonl([{"prompt": "a"}]), model=folder, max_tokens=1, output="plain")
    assert "tool_calls" not in rows_of("plain")[0]["completions"][0]


def test_calls_stay_in_the_text_where_they_did_in_the_first_release(folder, caller, monkeypatch):
    answer = f"<tool_call>{CALL}</tool_call>"
    [result] = caller.generate(["a"], chat_option={"tools": TOOLS}, choices_file=[answer])
    assert result.completion == answer

    options = {"model": folder, "output": "out", "choices_file": [answer]}
    source = jsonl([{"prompt": "a", "tools": TOOLS}] * 2)
    with monkeypatch.context() as before:  # the job begins with no field for calls
        before.setattr("batchgen.inputs.prompt_formats.PromptFormat._may_have_tools", lambda _: False)
        batchgen.run(source, limit=0, **options)
    batchgen.run(source, **options)
    assert [row["completion"] for row in rows_of()] == [answer] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "wether"}, "not one of the tools: weather, plan, clock"),
        ({"tools": TOOLS, "tool_choice": "plan", "regex": "a"}, "--regex cannot be used"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"$ref": "#/a"}}}], "tool_choice": "f"},
            "the tool 'f'",
        ),
    ],
)
def test_a_choice_that_cannot_be_forced_is_refused(folder, options, words):
    with pytest.raises(Refused, match=words):
        batchgen.run(jsonl([{"prompt": "a"}]), model=folder, **options)
