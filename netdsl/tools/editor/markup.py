"""Markdown for the editor."""

import re

from lsprotocol import types


def markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)


def fenced(text: str, language: str = "netdsl") -> str:
    """A code block that nothing in the text can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
