"""Decides what a picture of a network shows. Its repeats are the table's."""

import os
from collections import Counter
from collections.abc import Iterator

from netdsl.diagnostics.wording import count
from netdsl.graph.costs import elements
from netdsl.graph.graph import Graph
from netdsl.graph.nodes import Block, Loop, Node, Operation, Step, Tensor, steps_in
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
        self.rows = {row.first: row for _, row in flattened(rows(graph, expand))}
        self.calls = Counter(step.callee.name for step in self.rows if step.callee)
        self.wiring = Wiring()
        #: For a step that is drawn, all the steps that it stands for.
        self.folded: dict[Step, list[Step]] = {}
        #: The first opened call of each form of block.
        self.opened: dict[object, str] = {}
        self.readers = Counter([*graph.outputs.values(), *_read_in(graph.root)])
        #: The tied keys under each path.
        self.tied: dict[str, list[str]] = {}
        for key in graph.ties:
            for path in _prefixes(key):
                self.tied.setdefault(path, []).append(key)
        self.owners = {owner.rpartition(".")[0] for owner in graph.ties.values()}
        self.weights = graph.weights() if graph.ties else {}

    def picture(self) -> Picture:
        graph, items = self.graph, list[Item]()
        for name, tensor in graph.inputs.items():
            items.append(box := self._port(name, tensor))
            self.wiring.give(box, tensor)
        items += self._items(graph.root.body, 0)
        for name, tensor in graph.outputs.items():
            items.append(box := self._port(name, tensor))
            self.wiring.take(box, tensor)
        file, requirements = os.path.basename(graph.source.path or ""), graph.requirements
        caption = labels.joined([file, count(graph.parameter_count, "parameter"), *map(str, requirements)])
        return Picture(caption, items, self.wiring.arrows(requirements, labels_all=self.expand))

    def _port(self, name: str, tensor: Tensor) -> Box:
        box = self.wiring.box("port", [name], "port")
        if tensor.type.dtype != self.graph.dtype:
            box.notes.append(tensor.type.dtype)
        return box

    def _twins(self, step: Step) -> list[Step]:
        return self.folded.setdefault(step, [step])

    def _fold(self, drawn: list[Node], other: list[Node]) -> None:
        for step, twin in zip(steps_in(drawn), steps_in(other), strict=False):
            self._twins(step).extend(self.folded.pop(twin, [twin]))

    def _items(self, body: list[Node], depth: int, items: list[Item] | None = None) -> list[Item]:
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
        runs: list[list[list[Node]]] = []
        for iteration in loop.iterations:
            # The table has no row for an iteration that it folded into the one before.
            if (first := next(steps_in(iteration), None)) in self.rows:
                runs.append([iteration])
            elif first:
                runs[-1].append(iteration)
        for drawn, *others in runs:
            if not others:
                self._items(drawn, depth, items)
                continue
            for other in others:
                self._fold(drawn, other)
            with self.wiring.repeating():
                if len(drawn) == 1 and isinstance(drawn[0], Step):
                    items.append(self._item(drawn[0], depth, len(others) + 1))
                else:
                    items.append(Cluster("", "", [], len(others) + 1, "", self._enclosed(drawn, depth)))

    def _enclosed(self, body: list[Node], depth: int) -> list[Item]:
        with self.wiring.enclosing() as forks:
            items = self._items(body, depth)
        return [*forks, *items]

    def _item(self, step: Step, depth: int, repeat: int) -> Item:
        item = self._block(step, step.callee, depth, repeat) if step.callee else self._layer(step)
        if isinstance(item, Box):
            item.repeat, item.sharing, item.parameters = repeat, self._sharing(step), self._parameters(step)
            item.notes[:0] = filter(None, [labels.name(self._twins(step))])
            self.wiring.connect(item, self._twins(step), self._twins(step))
        return item

    def _layer(self, step: Step) -> Box:
        assert step.operation is not None
        sign = labels.SIGNS.get(getattr(step.operation.operator, "sign", ""))
        if sign and len(step.inputs) == 2 and not step.operation.weights:
            return self.wiring.box("sign", [sign])
        return self.wiring.box("layer", [self._title(step)], labels.tone(step.operation))

    def _title(self, step: Step) -> str:
        return labels.operation_title([twin.operation for twin in self._twins(step) if twin.operation])

    def _block(self, step: Step, block: Block, depth: int, repeat: int) -> Item:
        blocks = [twin.callee for twin in self._twins(step) if twin.callee]
        name = labels.name(self._twins(step))
        settings = labels.block_settings(blocks)
        title = labels.titled(block.name, settings)
        if step.is_repeat or not self.rows[step].children or depth == self.depth:
            return self.wiring.box("layer", [title], "block")
        for other in blocks[1:]:
            self._fold(block.body, other.body)
        if not self.expand:
            # A small helper that is called all over would bury the picture in frames.
            if self.calls[block.name] > 1 and (box := self._chain(block)):
                return box
            if (form := _form(block)) in self.opened:
                box = self.wiring.box("layer", [title], "block")
                box.notes.append(f"like {self.opened[form]}")
                return box
            self.opened[form] = name or "the first"
        parameters = self._parameters(step)
        notes = [] if name == block.name else [name]
        if parameters:
            notes.append(labels.count(parameters) + (" each" if repeat > 1 else ""))
        items = self._enclosed(block.body, depth + 1)
        return Cluster(
            block.name, labels.listed(settings), notes, repeat, "shared" if step.shared else "", items
        )

    def _chain(self, block: Block) -> Box | None:
        """One box for a block that is a few layers in a row."""
        lines, tones, flowing = list[str](), list[str](), block.parameters
        for step in block.body:
            if isinstance(step, Loop) or not step.operation or step.shared or step.inputs != flowing:
                return None
            if lines and _is_follower(step.operation):
                lines[-1] += f" · {self._title(step)}"
            else:
                lines.append(self._title(step))
            tones.append(labels.tone(step.operation))
            flowing = step.outputs
        if flowing != block.results or len(lines) > _MOST_LINES:
            return None
        tone = min(tones, key=lambda tone: (tone == "plain", tone == "normalization"))
        return self.wiring.box("layer", lines, tone)

    def _follows(self, step: Step, box: Box) -> bool:
        if self.expand or not step.operation or not _is_follower(step.operation):
            return False
        if box.form != "layer" or box.tone == "block" or box.repeat > 1 or len(box.lines[-1]) > _LONG_LINE:
            return False
        if labels.name([step]) or self._sharing(step) or box.sharing:
            return False
        is_only_reader = all(self.readers[twin.inputs[0]] == 1 for twin in self._twins(step))
        return is_only_reader and self.wiring.only_result(box) is step.inputs[0]

    def _append(self, box: Box, step: Step) -> None:
        box.lines[-1] += f" · {self._title(step)}"
        box.parameters += self._parameters(step)
        self.wiring.connect(box, [], self._twins(step))

    def _parameters(self, step: Step) -> int:
        """A tied weight counts at its owner, and a shared instance where it first runs."""
        if step.is_repeat:
            return 0
        firsts = [shared.first for shared in step.callee.borrowed] if step.callee else []
        inside = [first for first in firsts if first.parent.prefix.startswith(f"{step.path}.")]
        tied = sum(elements(self.weights[key]) for key in self.tied.get(step.path, ()))
        return self.rows[step].parameters - tied + sum(map(self._parameters, inside))

    def _sharing(self, step: Step) -> str:
        keys = [key for twin in self._twins(step) for key in self.tied.get(twin.path, ())]
        if owners := list(dict.fromkeys(self.graph.ties[key].rpartition(".")[0] for key in keys)):
            return f"tied to {owners[0]}" + (", …" if len(owners) > 1 else "")
        if step.shared or (step.callee and step.callee.borrowed):
            return "shared" if step.shared else "has shared layers"
        return "tied" if step.path in self.owners else ""


def _read_in(block: Block) -> Iterator[Tensor]:
    for step in steps_in(block.body):
        yield from step.inputs
        if step.callee:
            yield from (*step.callee.results, *_read_in(step.callee))


def _is_follower(operation: Operation) -> bool:
    return operation.operator.category in _FOLLOWERS and len(operation.ports) == len(operation.results) == 1


def _prefixes(key: str) -> Iterator[str]:
    while key := key.rpartition(".")[0]:
        yield key


def _form(block: Block) -> object:
    """Equal for calls that run the same layers, wired alike, whatever their sizes."""
    steps = list(steps_in(block.body))
    tensors = [*block.parameters, *(tensor for step in steps for tensor in step.outputs)]
    places = {tensor: place for place, tensor in enumerate(tensors)}
    layers = [
        (step.operation.operator if step.operation else step.callee and _form(step.callee), step.name)
        for step in steps
    ]
    wires = [places[tensor] for step in steps for tensor in step.inputs]
    return block.name, *layers, *wires, *[places[tensor] for tensor in block.results]
