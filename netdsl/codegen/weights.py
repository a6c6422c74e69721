"""Writes what `tie=`, `init=` and `trainable=` do to a built model."""

import os
import re
from collections import Counter
from collections.abc import Callable

from netdsl.codegen.library import Library, Place
from netdsl.codegen.printing import literal
from netdsl.ir.graph import Graph, Init

_SUPPORT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "support.py")


def support(library: Library, name: str) -> str:
    return library.copy(Place(_SUPPORT, name))


def _attribute(key: str) -> str:
    return "self." + re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", key)


def _pattern(key: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", key)


def _patterns(keys: list[str], family_sizes: Counter[str]) -> list[str]:
    """Keys that differ only in their indexes get one pattern, so that depth adds no lines."""
    chosen = Counter(map(_pattern, keys))
    whole = {pattern for pattern, size in chosen.items() if size == family_sizes[pattern]}
    return list(dict.fromkeys(_pattern(key) if _pattern(key) in whole else key for key in keys))


class WeightLines:
    def __init__(self, graph: Graph, library: Library) -> None:
        self.graph, self.library = graph, library
        self._family_sizes = Counter(map(_pattern, graph.weights() if graph.inits or graph.frozen else ()))

    def ties(self) -> list[str]:
        return [f"{_attribute(key)} = {_attribute(owner)}" for key, owner in self.graph.ties.items()]

    def owner_resets(self) -> list[str]:
        """A tied weight starts as its owner's would, so the owner is reset last."""
        owners = dict.fromkeys(owner.rpartition(".")[0] for owner in self.graph.ties.values())
        return [f"{_attribute(owner)}.reset_parameters()" for owner in owners]

    def inits(self) -> list[str]:
        by_init: dict[Init, list[str]] = {}
        for key, init in self.graph.inits.items():
            by_init.setdefault(init, []).append(key)
        return [
            line for init, keys in by_init.items() for line in self._for_each(keys, self._init_call(init))
        ]

    def _init_call(self, init: Init) -> Callable[[str], str]:
        is_ours = init.function == "orthogonal_" and self.graph.dtype.endswith("16")
        function = (
            support(self.library, init.function)
            if is_ours
            else self.library.stock(f"nn.init.{init.function}")
        )
        keywords = "".join(f", {name}={literal(value)}" for name, value in init.keywords)
        return lambda weight: f"{function}({weight}{keywords})"

    def freezes(self) -> list[str]:
        buffers = self.graph.buffers() if self.graph.frozen else {}
        weights = [key for key in self.graph.frozen if key not in buffers]
        lines = self._for_each(weights, "{}.requires_grad_(False)".format)
        if states := [key for key in self.graph.frozen if key in buffers]:
            names = _patterns(states, Counter(map(_pattern, buffers)))
            layers = dict.fromkeys(name.rpartition(".")[0] for name in names)
            lines.append(f"{support(self.library, 'keep_in_eval')}(self, {', '.join(map(literal, layers))})")
        return lines

    def _for_each(self, keys: list[str], action: Callable[[str], str]) -> list[str]:
        names = _patterns(keys, self._family_sizes)
        if len(names) <= 3 and not any("*" in name for name in names):
            return [action(_attribute(name)) for name in names]
        listed = ", ".join(map(literal, names))
        return [
            f"for weight in {support(self.library, 'weights_named')}(self, {listed}):",
            f"    {action('weight')}",
        ]
