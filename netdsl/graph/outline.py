"""Separates the structure of a network's code from the plain values in it.

Blocks with the same outline are the same code but for those values, so they can be one class, and the calls
of a shared instance can be one module.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from netdsl.graph.nodes import Block, Node, Operation, Step, Tensor, steps_in
from netdsl.operators.lowering import Lowering, Port, Target, Unless
from netdsl.shapes.dims import Poly


class Slot(NamedTuple):
    """Stands for one of the layer's input tensors."""

    slot: int
    kind: str = "slot"


class Hole(NamedTuple):
    """Stands for a plain value. `default` holds the value, if any, at which its keyword is left out."""

    number: int
    in_constructor: bool
    default: tuple[Any, ...] = ()


class Template(NamedTuple):
    #: A lowering with slots and holes for leaves. Tuples, lists and slices are forms of their own.
    code: Any
    holes: list[Hole]
    values: list[Any]
    #: The part of `code` that constructs the layer's submodule, if it has one.
    module: Lowering | None

    @property
    def constructor_values(self) -> list[Any]:
        return [value for hole, value in zip(self.holes, self.values, strict=True) if hole.in_constructor]


def template_of(lowering: Lowering | Port, substitutes: Mapping[Target, Target] | None = None) -> Template:
    holes: list[Hole] = []
    values: list[Any] = []
    modules: list[Lowering] = []

    def hole(value: Any, in_constructor: bool, *default: Any) -> Hole:
        holes.append(Hole(len(holes), in_constructor, default))
        values.append(value)
        return holes[-1]

    def visit(part: Any, in_constructor: bool) -> Any:
        if isinstance(part, Port):
            return Slot(part.slot)
        if isinstance(part, Unless):
            if _is_plain(part.value):
                return hole(part.value, in_constructor, part.default)
            return visit(part.value, in_constructor)
        if isinstance(part, Lowering):
            inside = in_constructor or part.form == "new"
            args = tuple([visit(arg, inside) for arg in part.args])
            code = Lowering(
                part.form,
                (substitutes or {}).get(part.target, part.target),
                args,
                tuple([(k, visit(v, inside)) for k, v in part.keywords]),
            )
            if inside and not in_constructor:
                modules.append(code)
            return code
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            return Lowering(
                "slice", "", tuple([b if b is None else visit(b, in_constructor) for b in bounds])
            )
        if isinstance(part, tuple | list) and not (in_constructor and _is_plain(part)):
            form = "list" if isinstance(part, list) else "tuple"
            return Lowering(form, "", tuple([visit(item, in_constructor) for item in part]))
        return hole(part, in_constructor)

    code = visit(lowering, False)
    if len(modules) > 1:
        raise ValueError("a layer has at most one submodule")
    return Template(code, holes, values, modules[0] if modules else None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, Lowering | Port):
        return False
    return not isinstance(value, tuple | list) or all(map(_is_plain, value))


class Stepping(NamedTuple):
    """How a causal network runs on the next positions of a sequence, given a cache of the earlier ones."""

    #: The size of the sequence axis.
    time: Poly
    #: The code of the layers that have a state.
    cached: dict[Operation, Lowering]
    #: From this step on, only the positions whose results are wanted need computing.
    head: Step | None
    #: The network's own block calls that do not meet the sequence, and so run in the first step only.
    once: frozenset[Step]
    #: How many states one step takes from the cache.
    states: int

    def needs_cache(self, block: Block) -> bool:
        return any(
            step is self.head
            or (self.needs_cache(step.block) if step.block else step.operation in self.cached)
            for step in steps_in(block.body)
        )


class Outliner:
    """Numbers outlines. A block's number is higher than those of the blocks inside it."""

    def __init__(self, stepping: Stepping | None = None, optimize: bool = False) -> None:
        self.stepping, self.optimize = stepping, optimize
        self._numbers: dict[object, int] = {}
        self._of_block: dict[Block, int] = {}
        self._templates: dict[tuple[Operation, bool], Template] = {}

    def template(self, operation: Operation, *, has_cache: bool = True) -> Template:
        """The one place that chooses an operation's code. `has_cache` is False where none can be passed."""
        cached = self.stepping.cached.get(operation) if self.stepping and has_cache else None
        key = operation, cached is not None
        if key not in self._templates:
            lowering = cached or operation.operator.torch(operation.args)
            self._templates[key] = template_of(
                lowering, operation.operator.optimized if self.optimize else None
            )
        return self._templates[key]

    def of_step(self, step: Step) -> object:
        if step.block:
            return self.of_block(step.block)
        assert step.operation is not None
        return step.operation.operator, self.template(step.operation).code

    def of_block(self, block: Block) -> int:
        if block not in self._of_block:
            places = {tensor: place for place, tensor in enumerate(block.parameters)}
            body = self._of_body(block.body, block, places)
            members = tuple([(step.label, self.of_step(step)) for step in block.members if step.shared])
            results = tuple([places[result] for result in block.results])
            key = block.name, len(block.parameters), len(block.borrowed), members, body, results
            self._of_block[block] = self._numbers.setdefault(key, len(self._numbers))
        return self._of_block[block]

    def _of_body(self, body: list[Node], block: Block, places: dict[Tensor, int]) -> tuple[object, ...]:
        outline: list[object] = []
        for node in body:
            if isinstance(node, Step):
                inputs = tuple([places[tensor] for tensor in node.inputs])
                ports = tuple(node.operation.ports) if node.operation else ()
                shared = [node.shared, *(node.callee.borrowed if node.callee else ())]
                owners = tuple([block.borrowed.index(s) if s in block.borrowed else s and -1 for s in shared])
                is_head = self.stepping is not None and node is self.stepping.head
                outline.append(
                    (node.label, owners, self.of_step(node), ports, inputs, len(node.outputs), is_head)
                )
                places.update({tensor: len(places) + place for place, tensor in enumerate(node.outputs)})
            else:
                outline.append(
                    tuple([self._of_body(iteration, block, places) for iteration in node.iterations])
                )
        return tuple(outline)
