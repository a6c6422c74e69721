"""Loads the Lark parser, with its LALR tables cached for each user."""

import os
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from zlib import crc32

import lark

from netdsl.syntax.tree_transformer import TreeTransformer


def _cache_file(grammar: str) -> str:
    # The cache is a pickle, so it must not lie in the shared temporary folder, as it does by default.
    home = (
        os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    )
    name = f"grammar-{crc32(grammar.encode()):x}-{lark.__version__}-{sys.implementation.cache_tag}"
    return os.path.join(home, "netdsl", name)


@cache
def load() -> tuple[lark.Lark, TreeTransformer]:
    """The parser of logical lines, and the transformer that it calls."""
    folder = import_module("netdsl.grammar").__path__[0]
    with open(os.path.join(folder, "netdsl.lark"), encoding="utf-8") as file:
        grammar = file.read()
    transformer, path = TreeTransformer(), _cache_file(grammar)
    cached: str | bool = False
    with suppress(OSError):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        cached = path
    # Lark rebuilds a damaged cache and survives an unwritable one, but logs a traceback for each.
    lark.logger.disabled = True
    try:
        options = {"parser": "lalr", "lexer": "basic", "start": "line"}
        return lark.Lark(grammar, transformer=transformer, cache=cached, **options), transformer
    finally:
        lark.logger.disabled = False
