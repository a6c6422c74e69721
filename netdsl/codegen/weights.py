"""Writes what `tie=`, `init=` and `trainable=` do to a built model."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property

from netdsl.codegen.attributes import assignment, attribute
from netdsl.codegen.buffers import initial_values
from netdsl.codegen.library import Library, support
from netdsl.codegen.printing import literal
from netdsl.ir.graph import Graph, Init
from netdsl.ir.walking import layers_in, walk

_WEIGHT_INIT = Init("normal_", (("std", 0.02),))


def _pattern(key: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", key)


def _patterns(keys: list[str], family_sizes: Counter[str]) -> list[str]:
    """Keys that differ only in their indexes get one pattern, so that depth adds no lines."""
    chosen = Counter(map(_pattern, keys))
    whole = {pattern for pattern, size in chosen.items() if size == family_sizes[pattern]}
    return list(dict.fromkeys(_pattern(key) if _pattern(key) in whole else key for key in keys))


class WeightLines:
    def __init__(self, graph: Graph, library: Library) -> None:
        self.graph, self.library = graph, library
        layers = [layer for root in graph.roots for layer in layers_in(root, repeats=False)]
        #: The layers that are a parameter or a buffer, and so have no `reset_parameters` of their own.
        self._tensors = {path: layer for path, layer in layers if layer.operator.is_tensor}
        has_settings = graph.inits or graph.frozen or self._tensors
        self._family_sizes = Counter(map(_pattern, graph.weights() if has_settings else ()))

    @cached_property
    def _blocks(self) -> set[str]:
        return {call.path for root in self.graph.roots for call in walk(root) if call.block}

    def _attribute(self, key: str) -> str:
        return attribute(key, modules=self._blocks)

    def ties(self) -> list[str]:
        return [
            assignment(
                key, (self._getter if key in self._tensors else self._attribute)(owner), modules=self._blocks
            )
            for key, owner in self.graph.ties.items()
        ]

    def _getter(self, key: str) -> str:
        """Unlike an attribute of a submodule, its result has a type that `mypy` accepts."""
        kind = "buffer" if key in self._tensors and self._tensors[key].buffers else "parameter"
        return f"self.get_{kind}({literal(key)})"

    def _tensor(self, key: str) -> str:
        return self._getter(key) if key in self._tensors and "." in key else self._attribute(key)

    def owner_resets(self) -> list[str]:
        """A tied weight starts as its owner's would, so the owner is reset last."""
        owners = dict.fromkeys(
            owner.rpartition(".")[0] for owner in self.graph.ties.values() if owner not in self._tensors
        )
        return [f"{self._attribute(owner)}.reset_parameters()" for owner in owners]

    def inits(self) -> list[str]:
        by_init: dict[Init, list[str]] = {}
        learned = [
            key for key, layer in self._tensors.items() if layer.weights and key not in self.graph.ties
        ]
        for key, init in {**dict.fromkeys(learned, _WEIGHT_INIT), **self.graph.inits}.items():
            by_init.setdefault(init, []).append(key)
        lines = [
            line for init, keys in by_init.items() for line in self._for_each(keys, self._init_call(init))
        ]
        return lines + self._buffer_fills()

    def _buffer_fills(self) -> list[str]:
        if not any(layer.buffers for layer in self._tensors.values()):
            return []
        by_code: dict[tuple[str, ...], list[str]] = {}
        for key, code in initial_values(self.graph, self.library).items():
            by_code.setdefault(code, []).append(key)
        family_sizes, lines = Counter(map(_pattern, self.graph.buffers())), list[str]()
        for (*statements, value), keys in by_code.items():
            lines += statements
            if len(keys) == 1:
                lines.append(f"{self._tensor(keys[0])}.copy_({value})")
            else:
                names = ", ".join(map(literal, _patterns(keys, family_sizes)))
                buffers = f"{support(self.library, 'buffers_named')}(self, {names})"
                lines += [f"for buffer in {buffers}:", f"    buffer.copy_({value})"]
        return lines

    def _init_call(self, init: Init) -> Callable[[str], str]:
        if init.function == "orthogonal_" and self.graph.dtype.endswith("16"):
            function = support(self.library, init.function)
        else:
            function = self.library.stock(f"nn.init.{init.function}")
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
            return [action(self._tensor(name)) for name in names]
        listed = ", ".join(map(literal, names))
        return [
            f"for weight in {support(self.library, 'weights_named')}(self, {listed}):",
            f"    {action('weight')}",
        ]
