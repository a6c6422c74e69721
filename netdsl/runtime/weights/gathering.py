"""The way back: a model's weights in the keys and layout of a foreign checkpoint."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor, nn

from netdsl.checkpoints.choosing import mappings_called
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.key_routes import Part, Routing, Shape, compiled
from netdsl.checkpoints.regions import Regions
from netdsl.checkpoints.reversing import foreign_keys, loses_names
from netdsl.ir.graph import Graph
from netdsl.ir.key_rules import Rule
from netdsl.runtime.origin import origin_of, unwrapped
from netdsl.runtime.weights.layout import Layout
from netdsl.runtime.weights.reading import folded_weight, headers_of


class Gathering:
    """Makes each tensor of a checkpoint when it is asked for, so that a writer holds few at a time."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        graph = origin_of(model).network.graph
        self.tensors: dict[str, Tensor] = unwrapped(model).state_dict()
        self._layout, self._graph = layout, graph
        self._shapes = {key: tuple(tensor.shape) for key, tensor in self.tensors.items()}
        _check_keys(graph, self.tensors)
        self._rules = _rules_of(graph, layout)
        self._routing = Routing(layout.shapes, self._rules)
        if unnamed := self._unnamed(needs_tied=not layout.shapes):
            self._warn_of_lost_names(unnamed)
            self._routing = Routing(foreign_keys(unnamed, self._rules) | layout.shapes, self._rules)
            if unnamed := self._unnamed(needs_tied=False):
                raise ValueError(
                    f"no key of the mapping is known to give `{next(iter(unnamed))}`; "
                    "pass `like=` a checkpoint or a module that has the keys you want"
                )
        self._regions = Regions(self._routing, self._shapes)

    def _unnamed(self, *, needs_tied: bool) -> dict[str, Shape]:
        """The weights that no key leads to. A checkpoint that held one of two tied keys goes on doing so."""
        named = {key for route in self._routing.routes.values() for key in route.keys}
        if not needs_tied:
            named |= {key for key in self._graph.ties if self._is_tied(key)}
            named |= {
                owner for key, owner in self._graph.ties.items() if self._is_tied(key) and self._has(key)
            }
            named |= {key for key in self._shapes if key.endswith(".num_batches_tracked")}
        return {key: shape for key, shape in self._shapes.items() if key not in named}

    def _has(self, key: str) -> bool:
        return any(key in route.keys for route in self._routing.routes.values())

    def _is_tied(self, key: str) -> bool:
        ours, owner = self.tensors[key], self.tensors[self._graph.ties[key]]
        return ours.data_ptr() == owner.data_ptr()

    def _warn_of_lost_names(self, keys: Mapping[str, Shape]) -> None:
        for rule in filter(loses_names, self._rules):
            for target in filter(None, rule.targets):
                if not self._layout.shapes and any(map(compiled(target.replace("#", "*")).search, keys)):
                    warnings.warn(
                        f'the rule "{rule.pattern}" cannot be undone without a checkpoint, so "{target}" '
                        "stays in the keys; pass `like=` a checkpoint or a module that has the keys you want",
                        stacklevel=4,
                    )

    def makers(self) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        slices = {name for names in self._routing.slices.values() for name in names}
        for source in self._routing.shapes:
            if source in slices or not self._is_used(source):
                continue
            if pair := self._layout.folds.get(source):
                yield pair.gain, partial(self._gain, source)
                yield pair.direction, partial(self._direction, source)
            else:
                yield source, partial(self._gathered, source)

    def _is_used(self, source: str) -> bool:
        if source in self._routing.slices:
            return any(map(self._is_used, self._routing.slices[source]))
        return any(key in self.tensors for key in self._routing.routes[source].keys)

    def _gathered(self, source: str) -> Tensor:
        if source in self._routing.slices:
            return torch.stack([self._gathered(name) for name in self._routing.slices[source]])
        route, shape = self._routing.routes[source], self._routing.transposed_shape(source)
        parts = [self._region(part, source) for part in route.parts]
        kept = self._layout.originals.get(source)
        if kept is not None and route.parts[0].added and not route.split and not route.transpose:
            moved = (kept.to(parts[0].device, torch.float64) + route.parts[0].added).to(parts[0].dtype)
            if torch.equal(moved.flatten(), parts[0].flatten()):
                return kept.to(parts[0], copy=True)
        parts = [t - part.added if part.added else t for t, part in zip(parts, route.parts, strict=True)]
        if route.split:
            axis, groups = route.split
            if route.reshape:
                parts = [part.reshape(*shape[:axis], -1, *shape[axis + 1 :]) for part in parts]
            runs = [torch.unflatten(part, axis, (groups, -1)) for part in parts]
            whole = torch.cat(runs, axis + 1).flatten(axis, axis + 1)
        else:
            whole = parts[0].reshape(_resized(shape, parts[0])) if route.reshape else parts[0]
        if route.transpose:
            whole = whole.permute([route.transpose.index(axis) for axis in range(whole.ndim)])
        return whole.contiguous()

    def _region(self, part: Part, source: str) -> Tensor:
        if not part.key or (region := self._regions.of(part)) is None:
            raise ValueError(f"`{source}` cannot be put together again: the mapping ignores a part of it")
        # safetensors refuses to write tensors that overlap in memory.
        return self.tensors[part.key][region.subscript].clone() if region.cuts else self.tensors[part.key]

    def _gain(self, source: str) -> Tensor:
        weight, name = self._gathered(source), self._layout.folds[source].gain
        if self._is_as_loaded(source, weight):
            return self._layout.originals[name].to(weight, copy=True)
        shape = self._layout.gains[source]
        axes = [axis for axis in range(weight.ndim) if not shape or shape[axis] == 1]
        if not axes:
            return weight.abs()
        norm: Tensor = torch.linalg.vector_norm(weight, dim=axes, keepdim=bool(shape))
        return norm

    def _direction(self, source: str) -> Tensor:
        weight, name = self._gathered(source), self._layout.folds[source].direction
        if self._is_as_loaded(source, weight):
            return self._layout.originals[name].to(weight, copy=True)
        # A zero row has no direction, and would give NaN.
        return torch.where(self._gain(source) == 0, 1, weight)

    def _is_as_loaded(self, source: str, weight: Tensor) -> bool:
        gain, direction = (self._layout.originals.get(key) for key in self._layout.folds[source])
        if gain is None or direction is None:
            return False
        return torch.equal(folded_weight(gain, direction).to(weight), weight)


def _rules_of(graph: Graph, layout: Layout) -> Sequence[Rule]:
    """A model that came with no layout takes the first mapping."""
    mappings = mappings_called(graph, layout.mapping or None)
    mapping = next(filter(None, mappings), None)
    return (*layout.before, *(mapping.rules if mapping else ()), *layout.after)


def _check_keys(graph: Graph, tensors: Mapping[str, Tensor]) -> None:
    fit = Fit(graph, headers_of(tensors))
    if changed := [*fit.unexpected, *fit.missing]:
        raise ValueError(
            f"the model no longer has the weights of its network (`{changed[0]}` differs); "
            "merge adapters first, as with `merge_and_unload()`"
        )
    if fit.misshapen:
        raise ValueError(
            f"`{fit.misshapen[0].key}` no longer has the shape that its network gives it; "
            "to change a size, set its param and load the weights with `resize=`"
        )


def _resized(shape: Shape, weight: Tensor) -> Shape:
    """The stored shape, or for a weight that has been resized, its own with the stored leading ones."""
    if prod(shape) == weight.numel():
        return shape
    return (*[1] * (len(shape) - weight.ndim), *weight.shape)
