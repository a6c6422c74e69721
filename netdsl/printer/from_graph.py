"""Makes the printer's outline of a network that has been checked."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from netdsl.ir import nodes
from netdsl.ir.graph import Graph, Init, Variant
from netdsl.ir.names import Namespace, identifier, labelled, state_key
from netdsl.ir.nodes import Block, BlockCall, Call, Instance, OpCall, Value
from netdsl.ir.walking import calls_in, own_buffers, own_weights, walk
from netdsl.operators.declaration import OWN_KEY
from netdsl.printer.literals import Code, literal, short_list
from netdsl.printer.outline import INSTANCE, Body, Item, Repeat, Step, Tensor, in_families, steps_in


class Widths(Enum):
    """Which of the widths that can be inferred are written."""

    AS_GIVEN, OF_RESULTS, ALL = range(3)


class Converter:
    """Makes a step of a call."""

    def __init__(self, graph: Graph, widths: Widths) -> None:
        self.graph, self.widths, self.frozen = graph, widths, set(graph.frozen)
        self._tensors: dict[Value, Tensor] = {}

    def tensor(self, value: Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = Tensor(value.shape, value.name, value.type.features)
        return self._tensors[value]

    def step(self, call: OpCall, prefixes: Sequence[str] = ("",)) -> Step:
        """`prefixes` are those of the blocks around it, the innermost first."""
        operation, operator = call.operation, call.operation.operator
        step = Step(operator, {}, list(map(self.tensor, call.outputs)), dict(operation.arguments))
        for port, value in zip(operation.ports, call.inputs, strict=True):
            if "[" in port:
                listed = step.tensors.setdefault(port.partition("[")[0], [])
                assert isinstance(listed, list)
                listed.append(self.tensor(value))
            else:
                step.tensors[port] = self.tensor(value)
        for argument in operator.inferable:
            # The width of an input is keyword-only.
            is_left_open = self.widths is Widths.AS_GIVEN and argument.name not in operation.given
            if is_left_open or (argument not in operator.positional and self.widths is not Widths.ALL):
                step.inferred.add(argument.name)
        if operator.category == "tensors" and isinstance(step.values.get("value"), tuple):
            step.values["value"] = Code(_as_lists(step.values["value"]))
        step.values.update(self._settings(call, prefixes))
        return step

    def _settings(self, call: OpCall, prefixes: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """`init=`, `trainable=` and `tie=`, each on the layer that has the weight."""
        graph = self.graph
        keys = {key: state_key(call.path, key) for key in own_weights(call)}
        if inits := {key: _scheme(graph.inits[full]) for key, full in keys.items() if full in graph.inits}:
            first = next(iter(inits.values()))
            is_uniform = len(inits) == len(keys) > 1 and set(inits.values()) == {first}
            yield "init", first if OWN_KEY in keys else {"*": first} if is_uniform else inits
        state = [*keys, *own_buffers(call)]
        if frozen := {key: False for key in state if state_key(call.path, key) in self.frozen}:
            yield "trainable", False if len(frozen) == len(state) else frozen
        ties = {}
        for key, full in keys.items():
            if owner := graph.ties.get(full):
                ties[key] = owner.removeprefix(next(each for each in prefixes if owner.startswith(each)))
        if ties:
            is_short = list(ties) in (["weight"], [OWN_KEY])
            yield "tie", next(iter(ties.values())).removesuffix(".weight") if is_short else ties


def sharing_step(calls: Sequence[Step]) -> Step:
    """The `shared(...)` for some calls of one module, which it changes to call that."""
    first = calls[0]
    made = Step(first.target, {}, [Tensor(None)], label=first.label, tag=first.tag, is_sharing=True)
    is_preset = all(literal(each.values) == literal(first.values) for each in calls)
    made.values = {x: y for x, y in first.values.items() if is_preset or x in ("init", "trainable", "tie")}
    made.inferred = set.intersection(*(each.inferred for each in calls))
    for each in calls:
        each.values = {name: value for name, value in each.values.items() if name not in made.values}
        each.tensors = {INSTANCE: made.outputs[0], **each.tensors}
    return made


def outline_of(graph: Graph, widths: Widths) -> list[Body]:
    """A body for each variant."""
    families, loops = _families(graph.roots), _loop_keys(graph.roots)
    variants = graph.variants or [Variant({}, graph)]
    return [_Outliner(graph, widths, families, loops).root(each) for each in variants]


class _Outliner:
    def __init__(
        self,
        graph: Graph,
        widths: Widths,
        families: Mapping[Block, Hashable],
        loops: Mapping[nodes.Loop, Hashable],
    ) -> None:
        self.loops = loops
        self.graph, self.converter, self.families = graph, Converter(graph, widths), families
        #: The first block with each prefix. The others are further calls of a shared instance.
        self._first: dict[str, Block] = {}
        #: The steps that call each instance, and the tensor that stands for it in each block under way.
        self._calls: list[dict[Instance, list[Step]]] = []
        self._seen_as: list[dict[Instance, Tensor]] = []

    def root(self, variant: Variant) -> Body:
        given, graph = variant
        body = self._body(graph.root, list(graph.inputs), [])
        # An input that is None may have been handed on before it was tested.
        read = {tensor for step in steps_in(body.items) for tensor in step.inputs}
        body.parameters = {
            name: x for name, x in body.parameters.items() if given.get(name, True) or x in read
        }
        body.tested = set(given)
        body.results = dict(zip(graph.outputs, body.results.values(), strict=True))
        return body

    def _body(self, block: Block, names: list[str], outer: list[str]) -> Body:
        tensor, prefixes = self.converter.tensor, [block.prefix, *outer]
        parameters = dict(zip(names, map(tensor, block.parameters), strict=True))
        borrowed = {each: Tensor(None) for each in block.borrowed if each.path not in self.graph.externs}
        namespace = Namespace(parameters)
        parameters.update({namespace.claim(identifier(x.name)): each for x, each in borrowed.items()})
        own = [x.shared for x in block.members if x.shared and x.path not in self.graph.externs]
        self._calls.append({instance: [] for instance in own})
        self._seen_as.append(borrowed | {instance: Tensor(None) for instance in own})
        items = list(self._items(block.body, prefixes))
        made, seen_as = [], self._seen_as.pop()
        for instance, steps in self._calls.pop().items():
            held = [step.tensors[INSTANCE] for step in steps]
            made.append(sharing_step(steps))
            made[-1].outputs, made[-1].label = [seen_as[instance]], labelled(instance.name, instance.run)
            made[-1].tag = instance.name
            for step, each in zip(steps, held, strict=True):
                step.tensors[INSTANCE] = each
        results = {str(at): tensor(value) for at, value in enumerate(block.results)}
        family = self.families.get(block)
        return Body(
            block.name, family, parameters, [*_in_loops(made, own), *items], results, dict(block.arguments)
        )

    def _items(self, body: nodes.Body, prefixes: list[str]) -> Iterator[Item]:
        for node in body:
            if isinstance(node, nodes.Loop):
                iterations = [list(self._items(each, prefixes)) for each in node.iterations]
                yield Repeat(iterations, self.loops[node])
            else:
                yield self._step(node, prefixes)

    def _step(self, call: Call, prefixes: list[str]) -> Step:
        tensor = self.converter.tensor
        if isinstance(call, OpCall):
            step = self.converter.step(call, prefixes)
        else:
            body = self._body(call.block, self._names(call.block), prefixes)
            instances = [
                self._seen_as[-1][x] for x in call.block.borrowed if x.path not in self.graph.externs
            ]
            given = [*map(tensor, call.inputs), *instances]
            step = Step(body, dict(zip(body.parameters, given, strict=True)), list(map(tensor, call.outputs)))
        step.tag = call.site.span
        if call.shared and call.path not in self.graph.externs:
            step.tensors[INSTANCE] = self._seen_as[-1][call.shared]
            next(each for each in reversed(self._calls) if call.shared in each)[call.shared].append(step)
        elif not call.shared:
            step.label = call.label
        return step

    def _names(self, block: Block) -> list[str]:
        first = self._first.setdefault(block.prefix, block)
        values = (first if len(first.parameters) == len(block.parameters) else block).parameters
        namespace = Namespace()
        namespace.taken = set()
        return [namespace.claim(value.name or "x") for value in values]


def _in_loops(steps: list[Step], instances: list[Instance]) -> list[Item]:
    """The instances that a loop made."""
    items: dict[Hashable, Item] = {}
    for step, instance in zip(steps, instances, strict=True):
        if instance.run is None:
            items[instance] = step
        else:
            repeat = items.setdefault(instance.name, Repeat([], instance.name))
            assert isinstance(repeat, Repeat)
            repeat.iterations.append([step])
    return list(items.values())


def _loop_keys(roots: list[Block]) -> dict[nodes.Loop, Hashable]:
    """Loops that have a call of the text in common are runs of one `for`."""
    parents: dict[Hashable, Hashable] = {}
    firsts: dict[nodes.Loop, Hashable] = {}

    def root_of(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = node = parents[parent]
        return node

    def visit(body: nodes.Body, depth: int) -> None:
        for node in body:
            if isinstance(node, BlockCall):
                visit(node.block.body, 0)
            elif isinstance(node, nodes.Loop):
                places = [(call.site.span, depth) for call in calls_in([node])]
                firsts[node] = places[0]
                for place in places:
                    parents[root_of(place)] = root_of(places[0])
                for iteration in node.iterations:
                    visit(iteration, depth + 1)

    for root in roots:
        visit(root.body, 0)
    return {loop: root_of(first) for loop, first in firsts.items()}


def _families(roots: list[Block]) -> dict[Block, Hashable]:
    blocks = [call.block for root in roots for call in walk(root) if isinstance(call, BlockCall)]
    inner = {x: [call.block for call in calls_in(x.body) if isinstance(call, BlockCall)] for x in blocks}
    families = in_families(inner, lambda block: (block.name, _first_name(block)))
    return {block: number for number, family in enumerate(families) for block in family}


def _first_name(block: Block) -> str | None:
    return block.parameters[0].name or "x" if block.parameters else None


def _as_lists(value: Any) -> str:
    return short_list(list(map(_as_lists, value))) if isinstance(value, tuple) else literal(value)


def _scheme(init: Init) -> Code:
    keywords = dict(init.keywords)
    if init.function in ("zeros_", "ones_", "constant_"):
        return Code(literal(keywords.get("val", int(init.function == "ones_"))))
    name = init.function.rstrip("_").replace("trunc_", "truncated_")
    return Code(f"{name}({', '.join(f'{key}={literal(value)}' for key, value in keywords.items())})")
