"""Decides which stored tensor fills which weight, from shapes alone."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate
from math import prod
from typing import NamedTuple

from netdsl.checkpoints.headers import DTYPES, Stored
from netdsl.checkpoints.key_routes import Route, Routing, Shape
from netdsl.checkpoints.regions import Region, Regions
from netdsl.checkpoints.resizing import Resizing, resizings
from netdsl.checkpoints.weight_norm import NormPair, norm_pairs, respelling_rules
from netdsl.ir.graph import Graph
from netdsl.ir.key_rules import KeyMapping, Rule, Split
from netdsl.shapes.dims import evaluate

_LOADABLE = {name for _, name in DTYPES.values()}
#: Old and converted checkpoints lack a batch norm's count of batches, and torch loads them too.
_COUNTER = ".num_batches_tracked"


class Transfer(NamedTuple):
    """One part of a stored tensor, and the weight that it fills."""

    source: str
    key: str
    route: Route
    #: The shape of the part, after transposing and before reshaping.
    shape: Shape
    #: Where it starts along the split axis, counted within one group.
    start: int
    #: What it fills of the weight, which is all of it unless tensors are joined or stacked.
    region: Region
    added: float


class Fit:
    """How a checkpoint meets a network under some rules, which are mostly those of `mapping`."""

    def __init__(
        self,
        graph: Graph,
        stored: Mapping[str, Stored],
        mapping: KeyMapping | None = None,
        skip: Iterable[str] = (),
        rules: Iterable[Rule] = (),
        optional: Collection[str] = (),
        resize: Collection[str] = (),
        moves: Mapping[str, str | None] | None = None,
    ) -> None:
        """The `optional` stored tensors are ignored if the network has no place for them.

        `moves` gives the keys of a saved model in an edited program, whose other weights are new.
        """
        self.moves = moves or {}
        self.graph, self.stored, self.mapping, self.rules = graph, dict(stored), mapping, tuple(rules)
        self._parameters = graph.weights()
        self.shapes = {
            key: tuple(evaluate(size, {}) for size in shape)
            for key, shape in (self._parameters | graph.buffers()).items()
        }
        #: The `weight_norm` pairs, by the key of the weight that each is folded into.
        self.folds: dict[str, NormPair] = {}
        self.routing = self._route()
        self.routes, self.refused_rules = self.routing.routes, self.routing.refused
        self._regions = Regions(self.routing, self.shapes)
        self.transfers: list[Transfer] = []
        #: The weights that keep their usual initial values. Tied ones go by their owner's key.
        self.skipped: list[str] = []
        #: The stored tensors that a rule or `skip` leaves out.
        self.ignored: list[str] = []

        #: The keys inside the modules of externs, each with the stored tensor that is to fill it.
        self.supplied: dict[str, str] = {}

        self.missing: list[str] = []
        #: The keys that the network does not have, with the stored tensor that each came from.
        self.unexpected: dict[str, str] = {}
        self.misshapen: list[Transfer] = []
        self.mistyped: list[Transfer] = []
        #: The globs that match nothing, each with what was to be done to it.
        self.idle_globs: dict[str, str] = {}

        self.left_out = self._resolve_skip(skip)
        if self.moves:
            moved = {self.owner(key) for key in self.moves.values() if key}
            self.left_out |= {key for key in self.shapes if self.owner(key) not in moved}
        self.resizable = self._resolve_resize(resize)
        for source, route in self.routes.items():
            if source in optional and not any(map(self._has_place, route.keys)):
                self.ignored.append(source)
            else:
                self._place(source, route)
        #: How the weights that take a tensor of another shape are made. Tied ones go by their owner's key.
        self.resized = self._adapt() if self.resizable else {}
        self._check_coverage()
        filled = {self.owner(transfer.key) for transfer in self.transfers}
        for key in self.shapes:
            if key not in filled and key not in graph.ties:
                is_optional = key in self.left_out or key.endswith(_COUNTER)
                (self.skipped if is_optional else self.missing).append(key)

    @property
    def faults(self) -> int:
        kinds = self.missing, self.unexpected, self.misshapen, self.mistyped, self.idle_globs
        return sum(map(len, kinds)) + len(self.refused_rules)

    @property
    def placement(self) -> set[object]:
        """Equal for two fits that give every weight the same values."""
        return {
            (t.source, self.owner(t.key), t.route.transpose, t.route.split, t.start, t.region, t.added)
            for t in self.transfers
        }

    @property
    def copies(self) -> list[Transfer]:
        """The transfers to a weight that an earlier one fills. Only loading can tell whether they agree."""
        first: dict[object, Transfer] = {}
        return [t for t in self.transfers if first.setdefault((self.owner(t.key), t.region), t) is not t]

    def owner(self, key: str) -> str:
        return self.graph.ties.get(key, key)

    def _has_place(self, key: str | None) -> bool:
        return key in self.shapes or (key or "").partition(".")[0] in self.graph.externs

    def _route(self) -> Routing:
        """Adds folded weights and slices to `stored`. A pair whose gain the network takes is not folded."""
        shapes = {key: tensor.shape for key, tensor in self.stored.items()}
        routing, rules = Routing(shapes, self.rules, self.moves), self.rules
        for key, pair in list(norm_pairs(shapes)):
            gain = routing.routes[pair.gain].keys[0] if pair.gain in routing.routes else None
            if respelling := respelling_rules(gain or "", self.shapes):
                self.rules += respelling
            elif not self._has_place(gain):
                self.folds[key], self.stored[key] = pair, self.stored[pair.direction]
                shapes[key] = shapes.pop(pair.direction)
                del shapes[pair.gain]
        routing = Routing(shapes, self.rules, self.moves) if self.folds or self.rules != rules else routing
        for whole, names in routing.slices.items():
            self.stored |= {name: Stored(routing.shapes[name], self.stored[whole].dtype) for name in names}
        return routing

    def _check_coverage(self) -> None:
        """The tensors that are joined or stacked must fill all of a weight, and each place once."""
        regions: dict[str, dict[Region, Transfer]] = {}
        for transfer in self.transfers:
            regions.setdefault(self.owner(transfer.key), {})[transfer.region] = transfer
        faulty = {self.owner(transfer.key) for transfer in self.misshapen}
        for key, parts in regions.items():
            if key not in faulty and sum(prod(region.shape) for region in parts) != prod(self.shapes[key]):
                self.misshapen.append(next(iter(parts.values())))

    def _resolve_resize(self, globs: Iterable[str]) -> set[str]:
        owners: set[str] = set()
        for glob in globs:
            named = {self.owner(key) for key in self.shapes if covers(glob, key)}
            if not named:
                self.idle_globs[glob] = "resized"
            owners |= named
        return owners

    def _adapt(self) -> dict[str, Resizing]:
        """Takes the transfers that `resize` can mend out of `misshapen`."""
        shapes: dict[Transfer, Shape] = {}
        for each in self.misshapen:
            rank, is_whole = len(self.shapes[each.key]), not any(part.slots for part in each.route.parts)
            is_cut = not each.route.split or each.shape != self.routing.transposed_shape(each.source)
            if self.owner(each.key) in self.resizable and is_whole and is_cut and 0 not in each.shape:
                shape = _with_rank(each.shape, rank) if each.route.reshape else each.shape
                if len(shape) == rank and "float" in self.stored[each.source].dtype:
                    shapes[each] = shape
        found = resizings(
            self.graph, {self.owner(t.key): (old, self.shapes[t.key]) for t, old in shapes.items()}
        )
        # The copies of a tied weight must all have had one shape.
        odd = {
            self.owner(t.key)
            for t in self.transfers
            if self.owner(t.key) in found and shapes.get(t) != found[self.owner(t.key)].old
        }
        self.misshapen = [t for t in self.misshapen if self.owner(t.key) not in found.keys() - odd]
        return {key: resizing for key, resizing in found.items() if key not in odd}

    def _resolve_skip(self, globs: Iterable[str]) -> set[str]:
        """A glob that names a weight of the network takes only such stored tensors as have no place."""
        keys: set[str] = set()
        for glob in globs:
            own = {key for key in self.shapes if covers(glob, key)}
            theirs = {
                key
                for source, route in self.routes.items()
                for key in route.keys
                if key is None or not own or key not in self.shapes
                if covers(glob, source) or covers(glob, key or "")
            }
            if not own and not theirs:
                self.idle_globs[glob] = "skipped"
            keys |= own | {key for key in theirs if key is not None}
        return keys | {key for key, owner in self.graph.ties.items() if owner in keys}

    def _place(self, source: str, route: Route) -> None:
        keys = [None if key in self.left_out else key for key in route.keys]
        if keys[0] and keys[0].partition(".")[0] in self.graph.externs and route.only_renames:
            self.supplied[keys[0]] = source
            return
        if all(key is None for key in keys):
            self.ignored.append(source)
        self.unexpected |= {key: source for key in keys if key is not None and key not in self.shapes}
        stored = self.stored[source]
        shape = self.routing.transposed_shape(source)
        regions = [
            self._regions.of(part) if key else None for key, part in zip(keys, route.parts, strict=True)
        ]
        wanted = [region.shape if region else None for region in regions]
        parts = _parts(shape, route.split, wanted, route.reshape) if route.split else [(shape, 0)]
        if route.split and not parts and all(self.owner(key or "") in self.resizable for key in keys):
            parts = _parts(shape, route.split, _in_proportion(shape, route.split.axis, wanted), False)
        for index, (key, region) in enumerate(zip(keys, regions, strict=True)):
            if key is None or key not in self.shapes:
                continue
            size, start = parts[index] if parts else (shape, 0)
            target = region or Region((), self.shapes[key])
            transfer = Transfer(source, key, route, size, start, target, route.parts[index].added)
            self.transfers.append(transfer)
            has_size = prod(size) == prod(target.shape) if route.reshape else size == target.shape
            if not (parts and region and has_size):
                self.misshapen.append(transfer)
            elif stored.dtype not in _LOADABLE or (key in self._parameters and "float" not in stored.dtype):
                self.mistyped.append(transfer)


def _parts(shape: Shape, split: Split, wanted: list[Shape | None], reshape: bool) -> list[tuple[Shape, int]]:
    """Each part's shape and start, or nothing if they do not add up. Unwanted parts share the rest."""
    axis, groups = split
    if axis >= len(shape) or not prod(shape):
        return []
    if not reshape and any(target is not None and len(target) != len(shape) for target in wanted):
        return []
    across = prod(shape) // shape[axis]
    known = [
        None if target is None else prod(target) // across if reshape else target[axis] for target in wanted
    ]
    share = (shape[axis] - sum(filter(None, known))) // max(1, known.count(None))
    sizes = [share if size is None else size for size in known]
    if sum(sizes) != shape[axis] or any(size < 1 or size % groups for size in sizes):
        return []
    starts = accumulate((size // groups for size in sizes), initial=0)
    return [((*shape[:axis], size, *shape[axis + 1 :]), next(starts)) for size in sizes]


def _in_proportion(shape: Shape, axis: int, wanted: list[Shape | None]) -> list[Shape | None]:
    """The parts of a fused tensor whose layer has been widened."""
    sizes = [target[axis] for target in wanted if target and len(target) == len(shape) > axis]
    if len(sizes) < len(wanted):
        return wanted
    return [(*shape[:axis], size * shape[axis] // sum(sizes), *shape[axis + 1 :]) for size in sizes]


def _with_rank(shape: Shape, rank: int) -> Shape:
    """With leading ones added or taken off."""
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return (*[1] * (rank - len(shape)), *shape)


def covers(glob: str, key: str) -> bool:
    """The name of a layer covers all that is in it."""
    return fnmatchcase(key, glob) or fnmatchcase(key, f"{glob}.*")
