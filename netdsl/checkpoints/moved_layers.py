"""Where the layers of a saved model are in an edited program, so that their weights can follow them."""

from collections.abc import Iterable

from netdsl.analysis.aligning import own_keys, paired_layers
from netdsl.checkpoints.fit import covers
from netdsl.ir.graph import Graph
from netdsl.ir.names import is_automatic, state_key


def is_edited(saved: Graph, graph: Graph) -> bool:
    """Other params alone are no edit: they are more likely to have been forgotten."""
    before, after = ([each.text for each in (side.source, *side.imports.values())] for side in (saved, graph))
    return before != after


def moves_between(saved: Graph, graph: Graph, skip: Iterable[str]) -> dict[str, str | None]:
    """The new key of each saved one, or None if its layer is gone. A given name outranks the order."""
    old_keys, new_keys = (side.weights() | side.buffers() for side in (saved, graph))
    moves = {key: key for key in old_keys if key in new_keys and not any(map(is_automatic, key.split(".")))}
    taken = set(moves)
    for old, new in paired_layers(saved, graph, lambda call: any(covers(glob, call.path) for glob in skip)):
        for name in own_keys(old):
            source, key = state_key(old.path, name), state_key(new.path, name)
            if source in old_keys and key in new_keys and source not in moves and key not in taken:
                moves[source] = key
                taken.add(key)
    return {key: moves.get(key) for key in old_keys}
