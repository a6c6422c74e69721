"""Numbers a picture's boxes, and joins them by following each tensor back to the box that gave it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from netdsl.ir.nodes import Block, BlockCall, Call, OpCall, Value
from netdsl.ir.walking import crossings
from netdsl.shapes.dims import Shape
from netdsl.shapes.requirements import Requirement
from netdsl.tools.pictures import labels
from netdsl.tools.pictures.picture import Arrow, Box, Form, depths


class _Origin(NamedTuple):
    box: Box
    #: Which of the box's results it is, and its name if there are several.
    result: int
    port: str
    shape: Shape


class _Wire(NamedTuple):
    origin: _Origin
    target: Box
    port: str


class Wiring:
    def __init__(self, root: Block) -> None:
        self._crossings = crossings(root)
        self._boxes = 0
        self._origins: dict[Value, _Origin] = {}
        self._results: dict[Box, Sequence[Value]] = {}
        self._wires: list[_Wire] = []
        #: The number of the first box in the innermost repeat that is being drawn.
        self._repeat_start = 0

    def box(self, form: Form, lines: list[str], tone: str = "plain") -> Box:
        self._boxes += 1
        return Box(self._boxes - 1, form, lines, tone)

    def give(self, box: Box, tensor: Value, result: int = 0, port: str = "") -> None:
        self._origins[tensor] = _Origin(box, result, port, tensor.shape)

    def take(self, box: Box, tensor: Value) -> None:
        origin = self._origin(tensor)
        assert origin is not None
        self._wires.append(_Wire(origin, box, ""))

    def connect(self, box: Box, readers: list[Call], writers: list[Call]) -> None:
        """Gives a box the inputs and the results of a layer's repeats."""
        wires: dict[tuple[_Origin, int], _Wire] = {}
        for call in readers:
            for slot, (tensor, port) in enumerate(zip(call.inputs, _input_ports(call, box), strict=True)):
                origin = self._origins.get(tensor) or self._origin(tensor)
                # What one repeat hands to the next goes without saying.
                if origin and (call is readers[0] or origin.box.number < self._repeat_start):
                    wires.setdefault((origin, slot), _Wire(origin, box, port))
        self._wires += wires.values()
        for call in writers:
            names = (
                call.operation.results if isinstance(call, OpCall) else [t.name or "" for t in call.outputs]
            )
            for result, (name, tensor) in enumerate(zip(names, call.outputs, strict=True)):
                self.give(box, tensor, result, name if len(names) > 1 and name != "out" else "")
        self._results[box] = writers[0].outputs

    def only_result(self, box: Box) -> Value | None:
        results = self._results.get(box, ())
        return results[0] if len(results) == 1 else None

    def _origin(self, tensor: Value) -> _Origin | None:
        while tensor not in self._origins and tensor in self._crossings:
            tensor = self._crossings[tensor]
        return self._origins.get(tensor)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        outer, self._repeat_start = self._repeat_start, self._boxes
        yield
        self._repeat_start = outer

    @contextmanager
    def enclosing(self) -> Iterator[list[Box]]:
        """Around a cluster. A tensor that is read twice inside enters once, and divides at a fork."""
        first_box, first_wire, forks = self._boxes, len(self._wires), list[Box]()
        yield forks
        wires = self._wires[first_wire:]
        entering = Counter(wire.origin for wire in wires if wire.origin.box.number < first_box)
        inner = {
            o: o._replace(box=self.box("fork", []), port="") for o, count in entering.items() if count > 1
        }
        forks += [origin.box for origin in inner.values()]
        self._wires[first_wire:] = [
            *(_Wire(origin, forked.box, "") for origin, forked in inner.items()),
            *(wire._replace(origin=inner.get(wire.origin, wire.origin)) for wire in wires),
        ]

    def arrows(self, requirements: Sequence[Requirement], labels_all: bool) -> list[Arrow]:
        depth = depths((wire.origin.box, wire.target) for wire in self._wires)
        arrows, read, shapes_in = list[Arrow](), set[_Origin](), defaultdict[Box, list[Shape]](list)
        for origin, target, port in self._wires:
            source, is_again, beside, shape = origin.box, origin in read, shapes_in[target], ""
            is_shown = labels_all or target.form == "port"
            if not is_again:
                read.add(origin)
                known = shapes_in[source][:1] + (beside if target.form == "sign" else [])
                is_shown = is_shown or origin.shape not in known
            if is_shown:
                shape = labels.shape(origin.shape, requirements)
            if origin.port not in ("", port):
                port = f"{origin.port} → {port}" if port else origin.port
            is_skip = is_again and not port and depth[target] > depth[source] + 1
            arrows.append(Arrow(source, target, shape, port, is_skip))
            beside.append(origin.shape)
        return _with_shortcuts(arrows, depth)


def _with_shortcuts(arrows: list[Arrow], depth: dict[Box, int]) -> list[Arrow]:
    """A skip may pass through one layer of its own, as ResNet's projections do."""
    entering, leaving = Counter(a.target for a in arrows), Counter(a.source for a in arrows)
    branches = {a.target for a in arrows if leaving[a.source] > 1 and a.target.form == "layer"}
    shortcuts = {
        source
        for source, target, _, _, _ in arrows
        if source in branches and entering[source] == leaving[source] == 1
        if target.form == "sign" and depth[target] > depth[source] + 1
    }
    return [a._replace(is_skip=True) if a.source in shortcuts or a.target in shortcuts else a for a in arrows]


def _input_ports(call: Call, box: Box) -> list[str]:
    """The name of each input, unless it is the main one or the order does not matter."""
    if isinstance(call, BlockCall):
        return [(value.name or "") if slot else "" for slot, value in enumerate(call.block.parameters)]
    if not call.inputs:
        return []
    ports, first = call.operation.ports, call.operation.operator.declared.inputs[0]
    if box.form == "sign":
        second = {labels.SIGNS["-"]: "subtrahend", labels.SIGNS["/"]: "divisor"}.get(box.lines[0], "")
        return [second if slot else "" for slot in range(len(ports))]
    return ["" if first.variadic or port == first.name else port for port in ports]
