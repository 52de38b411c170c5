"""Lays out one row's result as lines of text, for `batchgen show` and for notebooks."""

import html
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from batchgen.core.plurals import counted

_MAX_COMPLETIONS = 4
_MAX_LABELS = 8
_MAX_TOKENS = 12
_MAX_ALTERNATIVES = 5
_MAX_LINES = 12  # of one text
_MAX_CHARACTERS = 600


def shorten(text: str, width: int = 300) -> str:
    """Cut the middle out of a long text. Both ends stay, since a prompt's instruction may be at either."""
    return text if len(text) <= width else f"{text[: width * 2 // 3]} … {text[-(width // 3) :]}"


def text_lines(lead: str, text: str) -> Iterator[str]:
    """Yield a text after `lead`. Its later lines begin with a bar, so that they cannot pass for ours."""
    first, *rest = shorten(text, _MAX_CHARACTERS).replace("\r\n", "\n").split("\n")
    if len(rest) > _MAX_LINES:
        rest = [*rest[: _MAX_LINES - 4], "…", *rest[-3:]]
    yield f"{lead}{first}".rstrip()
    yield from (f"     | {line}".rstrip() for line in rest)


def result_lines(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines for a result, given as a mapping with the output's own columns."""
    if result["error"] is not None:
        yield f"  failed with {result['error_code']}: {shorten(result['error'])}"
    elif result.get("tokens") is not None:
        yield f"  logprob {result['logprob']:.3f} over {counted(result['tokens'], 'token')}"
        yield from _token_lines(result["completions"][0])
        return
    for number, each in enumerate(result["completions"][:_MAX_COMPLETIONS], 1):
        yield from _completion_lines(number, each)
    if (more := len(result["completions"]) - _MAX_COMPLETIONS) > 0:
        yield f"  and {more:,} more"
    if choices := sorted(result.get("choices") or (), key=lambda each: -each["probability"]):
        shown = [f"{shorten(each['label'], 60)} {each['probability']:.1%}" for each in choices[:_MAX_LABELS]]
        yield f"  probabilities: {', '.join(shown)}{', …' if len(choices) > _MAX_LABELS else ''}"
    if (parsed := result.get("parsed")) is not None:
        yield f"  parsed: {shorten(parsed if isinstance(parsed, str) else repr(parsed))}"


def _completion_lines(number: int, completion: Mapping[str, Any]) -> Iterator[str]:
    notes = [f"turn {completion['turn']}"] if completion.get("turn") is not None else []
    notes += [f"score {completion['score']:.3f}"] if completion.get("score") is not None else []
    notes += [f"logprob {completion['logprob']:.3f}", completion["finish_reason"]]
    yield from text_lines(f"  {number}. ({', '.join(notes)}) ", completion["text"])
    if completion.get("reasoning"):
        yield from text_lines("     reasoning: ", completion["reasoning"])
    for call in completion.get("tool_calls") or ():
        yield f"     calls {call['name']} with {shorten(call['arguments'])}"
    yield from _token_lines(completion)


def _token_lines(completion: Mapping[str, Any]) -> Iterator[str]:
    """Yield the log-probabilities of the first tokens, with the likeliest tokens in each place if known."""
    own, tops = completion.get("token_logprobs") or (), completion.get("top_logprobs") or ()
    if own and not (tops and tops[0]):
        shown = " ".join(f"{each:.2f}" for each in own[:_MAX_TOKENS])
        yield f"     token logprobs: {shown}{' …' if len(own) > _MAX_TOKENS else ''}"
        return
    for token, logprob, top in zip(completion["token_ids"], own[:_MAX_TOKENS], tops, strict=False):
        texts = {each["token_id"]: json.dumps(each["text"], ensure_ascii=False) for each in top}
        others = [each for each in top if each["token_id"] != token][:_MAX_ALTERNATIVES]
        listed = ", ".join(f"{texts[each['token_id']]} {each['logprob']:.2f}" for each in others)
        line = f"     {logprob:6.2f} {texts.get(token, f'(id {token})'):<14}"
        yield f"{line} or {listed}" if listed else line.rstrip()
    if len(own) > _MAX_TOKENS:
        yield f"     and {len(own) - _MAX_TOKENS:,} more"


def as_html(lines: Iterable[str]) -> str:
    """Return lines as HTML for a notebook. A model's text is escaped, and is not typeset as mathematics."""
    text = html.escape("\n".join(lines))
    return f'<pre class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap">{text}</pre>'
