"""Decides what a picture of a network shows. A repeat shows the range of each setting that varies in it."""

import os
from collections import Counter
from collections.abc import Iterator

from netdsl.analysis.counts import elements
from netdsl.analysis.likeness import Likeness, folding, same_operator, same_sizes
from netdsl.analysis.repeats import like_runs
from netdsl.diagnostics.wording import count
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Block, BlockCall, Body, Call, Loop, OpCall, Operation, Value
from netdsl.ir.walking import calls_in, walk
from netdsl.reports.table import flattened, rows
from netdsl.tools.pictures import labels
from netdsl.tools.pictures.picture import Box, Cluster, Item, Picture
from netdsl.tools.pictures.wiring import Wiring

#: A layer of these categories joins the box of the layer before it.
_FOLLOWERS = ("activation", "normalization", "regularization")
_MOST_LINES = 3
_LONG_LINE = 48


def draw(graph: Graph, *, expand: bool = False, depth: int | None = None) -> Picture:
    """`expand` gives every layer a box of its own. Blocks are opened down to `depth`."""
    return _Drawing(graph, expand, depth).picture()


class _Drawing:
    def __init__(self, graph: Graph, expand: bool, depth: int | None) -> None:
        self.graph, self.expand, self.depth = graph, expand, depth
        self.likeness, self.forms = None if expand else folding(same_sizes), Likeness(same_operator)
        self.rows = {row.first: row for _, row in flattened(rows(graph, expand, self.likeness))}
        self.calls = Counter(call.kind for call in self.rows if isinstance(call, BlockCall))
        self.wiring = Wiring(graph.root)
        #: For a call that is drawn, all the calls that it stands for.
        self.folded: dict[Call, list[Call]] = {}
        #: The first opened call of each form of block.
        self.opened: dict[int, str] = {}
        self.readers = Counter([*graph.outputs.values(), *_read_in(graph.root)])
        #: The tied keys under each path.
        self.tied: dict[str, list[str]] = {}
        for key in graph.ties:
            for path in _prefixes(key):
                self.tied.setdefault(path, []).append(key)
        self.owners = {path for owner in graph.ties.values() for path in (owner, owner.rpartition(".")[0])}
        self.weights = graph.weights() if graph.ties else {}

    def picture(self) -> Picture:
        graph, items = self.graph, list[Item]()
        for name, tensor in graph.inputs.items():
            if name in graph.optional and tensor not in self.readers:
                continue
            items.append(box := self._port(name, tensor))
            self.wiring.give(box, tensor)
        items += self._items(graph.root.body, 0)
        for name, tensor in graph.outputs.items():
            items.append(box := self._port(name, tensor))
            self.wiring.take(box, tensor)
        file, requirements = os.path.basename(graph.source.path or ""), graph.requirements
        caption = labels.joined([file, count(graph.parameter_count, "parameter"), *map(str, requirements)])
        return Picture(caption, items, self.wiring.arrows(requirements, labels_all=self.expand))

    def _port(self, name: str, tensor: Value) -> Box:
        box = self.wiring.box("port", [name], "port")
        if tensor.type.dtype != self.graph.dtype:
            box.notes.append(tensor.type.dtype)
        return box

    def _twins(self, call: Call) -> list[Call]:
        return self.folded.setdefault(call, [call])

    def _fold(self, drawn: Body, other: Body) -> None:
        for call, twin in zip(calls_in(drawn), calls_in(other), strict=False):
            self._twins(call).extend(self.folded.pop(twin, [twin]))

    def _items(self, body: Body, depth: int, items: list[Item] | None = None) -> list[Item]:
        items = [] if items is None else items
        for node in body:
            if isinstance(node, Loop):
                self._loop(node, depth, items)
            elif items and isinstance(last := items[-1], Box) and self._follows(node, last):
                self._append(last, node)
            else:
                items.append(self._item(node, depth, 1))
        return items

    def _loop(self, loop: Loop, depth: int, items: list[Item]) -> None:
        for drawn, *others in like_runs(loop, self.likeness):
            if not others:
                self._items(drawn, depth, items)
                continue
            for other in others:
                self._fold(drawn, other)
            with self.wiring.repeating():
                if len(drawn) == 1 and not isinstance(drawn[0], Loop):
                    items.append(self._item(drawn[0], depth, len(others) + 1))
                else:
                    items.append(Cluster("", "", [], len(others) + 1, "", self._enclosed(drawn, depth)))

    def _enclosed(self, body: Body, depth: int) -> list[Item]:
        with self.wiring.enclosing() as forks:
            items = self._items(body, depth)
        return [*forks, *items]

    def _item(self, call: Call, depth: int, repeat: int) -> Item:
        item = (
            self._block(call, call.block, depth, repeat) if isinstance(call, BlockCall) else self._layer(call)
        )
        if isinstance(item, Box):
            item.repeat, item.sharing, item.parameters = repeat, self._sharing(call), self._parameters(call)
            item.notes[:0] = filter(None, [labels.name(self._twins(call))])
            self.wiring.connect(item, self._twins(call), self._twins(call))
        return item

    def _layer(self, call: OpCall) -> Box:
        sign = labels.SIGNS.get(getattr(call.operation.operator, "sign", ""))
        if sign and len(call.inputs) == 2 and not call.operation.weights:
            return self.wiring.box("sign", [sign])
        return self.wiring.box("layer", [self._title(call)], labels.tone(call.operation))

    def _title(self, call: Call) -> str:
        return labels.operation_title(
            [twin.operation for twin in self._twins(call) if isinstance(twin, OpCall)]
        )

    def _block(self, call: Call, block: Block, depth: int, repeat: int) -> Item:
        blocks = [twin.block for twin in self._twins(call) if isinstance(twin, BlockCall)]
        name = labels.name(self._twins(call))
        settings = labels.block_settings(blocks)
        title = labels.titled(block.name, settings)
        if call.is_reuse or not self.rows[call].children or depth == self.depth:
            return self.wiring.box("layer", [title], "block")
        for other in blocks[1:]:
            self._fold(block.body, other.body)
        if not self.expand:
            # A small helper that is called all over would bury the picture in frames.
            if self.calls[block.name] > 1 and (box := self._chain(block)):
                return box
            if (form := self.forms.of_block(block)) in self.opened:
                box = self.wiring.box("layer", [title], "block")
                box.notes.append(f"like {self.opened[form]}")
                return box
            self.opened[form] = name or "the first"
        parameters = self._parameters(call)
        notes = [] if name == block.name else [name]
        if parameters:
            notes.append(labels.count(parameters) + (" each" if repeat > 1 else ""))
        items = self._enclosed(block.body, depth + 1)
        return Cluster(
            block.name, labels.listed(settings), notes, repeat, "shared" if call.shared else "", items
        )

    def _chain(self, block: Block) -> Box | None:
        """One box for a block that is a few layers in a row."""
        lines, tones, flowing = list[str](), list[str](), block.parameters
        for call in block.body:
            if not isinstance(call, OpCall) or call.shared or call.inputs != flowing:
                return None
            if lines and _is_follower(call.operation):
                lines[-1] += f" · {self._title(call)}"
            else:
                lines.append(self._title(call))
            tones.append(labels.tone(call.operation))
            flowing = call.outputs
        if flowing != block.results or len(lines) > _MOST_LINES:
            return None
        tone = min(tones, key=lambda tone: (tone == "plain", tone == "normalization"))
        return self.wiring.box("layer", lines, tone)

    def _follows(self, call: Call, box: Box) -> bool:
        if self.expand or not isinstance(call, OpCall) or not _is_follower(call.operation):
            return False
        if box.form != "layer" or box.tone == "block" or box.repeat > 1 or len(box.lines[-1]) > _LONG_LINE:
            return False
        if labels.name([call]) or self._sharing(call) or box.sharing:
            return False
        is_only_reader = all(self.readers[twin.inputs[0]] == 1 for twin in self._twins(call))
        return is_only_reader and self.wiring.only_result(box) is call.inputs[0]

    def _append(self, box: Box, call: Call) -> None:
        box.lines[-1] += f" · {self._title(call)}"
        box.parameters += self._parameters(call)
        self.wiring.connect(box, [], self._twins(call))

    def _parameters(self, call: Call) -> int:
        """A tied weight counts at its owner, and a shared instance where it first runs."""
        if call.is_reuse:
            return 0
        inside = []
        if isinstance(call, BlockCall) and (borrowed := call.block.borrowed):
            inside = [inner for inner in walk(call.block) if inner.shared in borrowed]
        tied = sum(elements(self.weights[key]) for key in self.tied.get(call.path, ()))
        return self.rows[call].parameters - tied + sum(map(self._parameters, inside))

    def _sharing(self, call: Call) -> str:
        keys = [key for twin in self._twins(call) for key in self.tied.get(twin.path, ())]
        if owners := list(dict.fromkeys(self.graph.ties[key].rsplit(".", 1)[0] for key in keys)):
            return f"tied to {owners[0]}" + (", …" if len(owners) > 1 else "")
        if call.shared or (call.block and call.block.borrowed):
            return "shared" if call.shared else "has shared layers"
        return "tied" if call.path in self.owners else ""


def _read_in(block: Block) -> Iterator[Value]:
    for call in walk(block):
        yield from call.inputs
        if isinstance(call, BlockCall):
            yield from call.block.results


def _is_follower(operation: Operation) -> bool:
    return operation.operator.category in _FOLLOWERS and len(operation.ports) == len(operation.results) == 1


def _prefixes(key: str) -> Iterator[str]:
    while key:
        yield key
        key = key.rpartition(".")[0]
