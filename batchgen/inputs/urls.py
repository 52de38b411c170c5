"""Tells URLs from paths, and removes the secrets from a URL before it is shown or stored."""

import re

_HTTP = re.compile(r"https?://", re.IGNORECASE)
_CREDENTIALS = re.compile(
    r"(?:(?<=http://)|(?<=https://))[^/?#\s]*@|(?<=://)[^/?#:\s]*:[^/?#\s]*@", re.IGNORECASE
)
_QUERY = re.compile(r"(https?://[^?#\s]*)[?#]\S*", re.IGNORECASE)


def is_url(path: str) -> bool:
    return "://" in path


def is_http(path: str) -> bool:
    return bool(_HTTP.match(path))


def redacted(text: str) -> str:
    """Return the text without the passwords of any URLs in it, and without the queries of HTTP ones."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))
