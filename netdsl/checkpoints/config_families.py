"""Finds the shipped network that a `config.json` describes."""

import os

from netdsl.evaluator.config_entries import entries_of
from netdsl.evaluator.config_spellings import Config, value_of
from netdsl.syntax import tree
from netdsl.syntax.parser import parse
from netdsl.syntax.reading import SHIPPED, located, read_file

#: Any other family's file has the name of its `model_type`.
_FILES = {"gemma3_text": "gemma3", "xlm-roberta": "roberta"}


def shipped_file(config: Config) -> str | None:
    """Its name, such as "netdsl:llama.net". None unless a file has both the family and the head."""
    family, architecture = str(config.get("model_type")), value_of(config, "architectures")
    stem = _FILES.get(family, family)
    name = f"{SHIPPED}{stem}.net"
    if not stem.isidentifier() or not os.path.isfile(located(name)):
        return None
    body = parse(read_file(name)).body
    params = [node.name.name for node in body if type(node) is tree.Param]
    known: dict[str, list[object]] = {}
    for node in body:
        if type(node) is tree.Declaration and node.kind == "config":
            for entry, (value, *_) in entries_of(node, params):
                items = value.items if type(value) is tree.Sequence else [value]
                known[entry.key] = [theirs for theirs, _ in entry.choices]
                known[entry.key] += [item.value for item in items if type(item) is tree.Literal]
    has_head = architecture is ... or architecture in known.get("architectures", ())
    return name if family in known.get("model_type", ()) and has_head else None
