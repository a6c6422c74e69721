"""What a torch module did in one call, as a flat graph of our operators that rewrites may change.

A captured trace has torch's semantics: no axis is special, and tensors of any ranks broadcast from the right.
Each computation has one spelling, so that a rewrite has few forms to match:

- All layout changes are `reshape(*shape)`, `permute(*order)` and `expand(*shape)`, with every axis listed.
- `"[]"` takes a tensor and a tuple with one item for each axis: a size, a slice, or a tensor of indices.
- `"+"`, `"<"`, `"@"` and the other signs take two tensors of one dtype, or a tensor and a number. There is
  also `"neg"` and `"~"`.
- Axes are counted from 0 and passed by keyword. A reduction's `dim` is a tuple.
- A layer that owns parameters of the original lists them in `Node.weights`. Any other use reads a `weight`.
- `full(shape, value=...)` stands for `zeros`, `ones` and their like.
- A `buffer` is saved with the weights and a `tensor` is not. Both have their values in `Node.data`.

`batching.with_batch` gives a trace whose calls are those of a program, word for word.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Self

import torch

from netdsl import limits
from netdsl.builder.budget import Budget
from netdsl.builder.builder import Builder
from netdsl.builder.drafts import DraftType, Tensor
from netdsl.builder.failures import AlreadyReported
from netdsl.builder.requests import Request, chosen_form
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Source, Span
from netdsl.operators import axes
from netdsl.operators.arguments import TENSOR_INDEX
from netdsl.operators.pattern import FLOATS
from netdsl.operators.registry import Registry
from netdsl.shapes.dims import Dim, Poly, Shape, show_shape
from netdsl.shapes.requirements import Requirement
from netdsl.shapes.solver import Solver

SIGNS = ("+", "-", "*", "/", "//", "%", "**", "@", "==", "!=", "<", "<=", ">", ">=", "&", "|", "^")
LAYOUT = ("reshape", "permute", "expand")
NOWHERE = Span(Source("", "<module>"), 0, 0)
_UNARY = {"neg": "-tensor", "~": "~tensor"}
_NEVER_CONSTANT = ("buffer", "rand", "randn", "untranslated", "if_training")
_REGISTRY = Registry()


class Untranslatable(Exception):
    """The language has no way to say something. `diagnostic` is the checker's, if it refused."""

    def __init__(
        self, reason: str, diagnostic: Diagnostic | None = None, *, is_mistake: bool = False
    ) -> None:
        super().__init__(reason)
        #: Whether torch would refuse it too.
        self.is_mistake = is_mistake
        self.diagnostic = diagnostic


class Stop(BaseException):
    """Ends a capture. Not even a bare `except` in the module can hide it."""

    #: Those of the capture that is running.
    raised: ContextVar[list["Stop"]] = ContextVar("raised")

    def __new__(cls, *args: Any) -> Self:
        cls.raised.get([]).append(stop := super().__new__(cls, *args))
        return stop


class StaysFrozen(Stop):
    """The batch norm at this path keeps its statistics in training, so the capture must start again."""


class StaysUncounted(Stop):
    """The batch norm at this path does not count its batches, so the capture must start again."""


@dataclass(eq=False)
class ModuleCall:
    """One run of a module's `forward`."""

    #: Its name in the original, such as `layer1.0`. That of the root is empty.
    path: str
    module: torch.nn.Module
    outer: "ModuleCall | None" = None
    #: The tensors that it was given, by the names of `forward`'s arguments, and the line that called it.
    arguments: "dict[str, Value]" = field(default_factory=dict, repr=False)
    span: Span = NOWHERE

    @property
    def lineage(self) -> "list[ModuleCall]":
        """From the root down to this call."""
        return [*self.outer.lineage, self] if self.outer else [self]


class Stored(NamedTuple):
    """Where a weight or buffer lies in the original. It is transposed first, then split, then reshaped."""

    key: str
    is_transposed: bool = False
    #: Which of `parts` it is, along axis 0. With `groups`, the parts alternate that many times.
    part: int = 0
    parts: int = 1
    groups: int = 1
    is_reshaped: bool = False
    #: Which row of axis 0 it is, where the original stacks several, as it may do with experts.
    row: int | None = None


class Value:
    """A tensor. Inputs have a name and no node."""

    def __init__(self, trace: "Trace", tensor: Tensor, node: "Node | None", name: str | None = None) -> None:
        self.trace, self.tensor, self.node, self.name = trace, tensor, node, name
        sources = node.inputs if node else []
        #: Whether it is the same in every call, whatever the inputs, their sizes and the weights.
        self.is_constant: bool = (
            node is not None
            and node.op not in _NEVER_CONSTANT
            and all(source.is_constant for source in sources)
            and not any(sizes_in([node.args, node.keywords]))
        )
        self.has_gradient: bool = (is_float(self) or self.op == "complex") and (
            node is None or (node.op != "detach" and any(source.has_gradient for source in sources))
        )

    @property
    def shape(self) -> Shape:
        """In the shortest form that the requirements so far allow, so that equal sizes compare equal."""
        return tuple(map(self.trace.solver.final, self.tensor.shape))

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return self.tensor.type.dtype

    @property
    def op(self) -> str:
        return self.node.op if self.node else "input"

    def then(self, op: str, /, *args: Any, **keywords: Any) -> "Value":
        """The result of an operator whose first argument is this tensor."""
        return self.trace.add(op, self, *args, **keywords)

    def __repr__(self) -> str:
        return f"<{self.name or self.op} {self.dtype}{show_shape(self.shape)}>"


@dataclass(eq=False, repr=False)
class Node:
    op: str
    args: list[Any]
    keywords: dict[str, Any]
    #: The innermost module that was running, and the innermost line outside torch.
    call: ModuleCall
    span: Span
    #: When it ran. A node from a rewrite has the time of the one that it replaces.
    time: int
    outputs: list[Value] = field(default_factory=list)
    #: By the layer's own keys, such as `weight` or `q_proj.bias`. That of a `weight` or `buffer` is "".
    weights: dict[str, Stored] = field(default_factory=dict)
    data: torch.Tensor | None = None

    @property
    def inputs(self) -> list[Value]:
        return list(values_in([self.args, list(self.keywords.values())]))

    def own(self, weights: Mapping[str, Stored]) -> None:
        self.weights = dict(weights)
        for value in self.outputs if weights else ():
            value.is_constant, value.has_gradient = False, is_float(value) and self.op != "buffer"


#: Starts the reason for what cannot be translated in that mode alone.
IN_TRAINING = "in training mode "


class ExternBlock(NamedTuple):
    """A module that could not be translated. A node calls it by its name in `Trace.externs`."""

    path: str
    reason: str
    span: Span


class Note(NamedTuple):
    """Something that the file does not keep of the original. The user is told, and so is its reader."""

    text: str
    span: Span | None = None


class Trace:
    def __init__(
        self, module: torch.nn.Module, dtype: str, solver: Solver | None = None, *, has_batch: bool = False
    ) -> None:
        self.module, self.dtype, self.has_batch = module, dtype, has_batch
        self.inputs: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}
        self.externs: dict[str, ExternBlock] = {}
        self.notes: list[Note] = []
        #: The results of the calls that may change a buffer. They must run even if nothing reads them.
        self.updates: list[Value] = []
        #: The paths of the modules that stay in eval mode while the rest trains.
        self.frozen: frozenset[str] = frozenset()
        #: The paths of the batch norms that leave `num_batches_tracked` alone in training, or have none.
        self.uncounted: frozenset[str] = frozenset()
        #: The paths of those that have just counted a batch, and have yet to normalise it.
        self.counting: set[str] = set()
        #: The original's parameters and buffers. A tensor with several keys is `Stored` under its first.
        self.tensors: dict[str, torch.Tensor] = {
            **dict(module.named_parameters(remove_duplicate=False)),
            **dict(module.named_buffers(remove_duplicate=False)),
        }
        #: What the next node gets. The clock stands still inside `at`.
        self.root = self.call = ModuleCall("", module)
        self.span = NOWHERE
        self._clock: Iterator[int] = count()
        state = State(Budget(limits.STEPS * 1000), {})
        state.dtype, state.solver = dtype, solver or state.solver
        self.solver, self._builder = state.solver, Builder(state)

    @property
    def free(self) -> list[str]:
        sizes = (size for value in self.inputs.values() for size in value.tensor.shape)
        return list(
            dict.fromkeys(name for size in sizes if isinstance(size, Poly) for name in sorted(size.symbols))
        )

    @property
    def requirements(self) -> list[Requirement]:
        """Those of the operators, and the conditions under which the original takes this path."""
        return self.solver.requirements(self.free)

    def add_input(self, name: str, shape: Shape, dtype: str) -> Value:
        features = axes.input_features(len(shape))
        type = self._builder.state.type(shape, dtype, features, bool(shape))
        self.inputs[name] = Value(self, Tensor(self._seen_as(type), self._builder.root), None, name)
        if self.has_batch:
            # `expand` gives a tensor the batch by this size.
            self._builder.state.declared_at[self.inputs[name].tensor] = NOWHERE
        return self.inputs[name]

    def add(self, op: str, /, *args: Any, **keywords: Any) -> Value:
        (result,) = self.add_node(op, *args, **keywords).outputs
        return result

    def add_layer(self, op: str, weights: Mapping[str, Stored], /, *args: Any, **keywords: Any) -> Value:
        node = self.add_node(op, *args, **keywords)
        node.own(weights)
        return node.outputs[0]

    def add_constant(self, data: Any) -> Value:
        """`data` is a tensor or a list of numbers."""
        data = torch.as_tensor(data)
        node = self.add_typed("tensor", [(tuple(data.shape), name_of_dtype(data.dtype))])
        node.data = data
        return node.outputs[0]

    def add_untranslated(self, reason: str, shape: Shape, dtype: str) -> Value:
        """It stops the capture only if it reaches an output, or if its shape is needed."""
        return self.add_typed("untranslated", [(shape, dtype)], reason).outputs[0]

    def add_node(self, op: str, /, *args: Any, **keywords: Any) -> Node:
        """Has the checker solve the call. Raises `Untranslatable` if it refuses."""
        node = Node(op, list(args), keywords, self.call, self.span, next(self._clock))
        for tensor in self._solved(node):
            tensor.type = self._seen_as(tensor.type)
            node.outputs.append(Value(self, tensor, node))
        return node

    def add_typed(self, op: str, types: list[tuple[Shape, str]], /, *args: Any, **keywords: Any) -> Node:
        """For a node whose results the caller knows."""
        node = Node(op, list(args), keywords, self.call, self.span, next(self._clock))
        has_batch = self.has_batch and any(value.tensor.type.has_batch for value in node.inputs)
        for shape, dtype in types:
            type = self._builder.state.type(shape, dtype, None, has_batch and bool(shape))
            if op in LAYOUT and (extremes := args[0].tensor.type.extremes):
                type = copy(type)
                type.extremes = extremes
            node.outputs.append(Value(self, Tensor(type, self._builder.root), node))
        return node

    @contextmanager
    def at(self, node: Node, call: ModuleCall | None = None) -> Iterator[None]:
        """Nodes added inside take this one's place: its module, its line and its time."""
        before = self.call, self.span, self._clock
        self.call, self.span, self._clock = call or node.call, node.span, count(node.time, 0)
        try:
            yield
        finally:
            self.call, self.span, self._clock = before

    def nodes(self) -> list[Node]:
        """Those that reach an output, in the order in which they ran, and each after its inputs."""
        live = upstream(*self.outputs.values())
        placed: dict[Node, None] = {}
        for node in sorted(live, key=lambda node: node.time):
            placed.update(dict.fromkeys(upstream(*node.outputs, known=placed)))
        return list(placed)

    def readers(self) -> Mapping[Value, list[Node | None]]:
        """The live nodes that read each value, once for each time. None stands for an output."""
        found: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes():
            for value in node.inputs:
                found[value].append(node)
        for value in self.outputs.values():
            found[value].append(None)
        return found

    def listing(self) -> str:
        """For debugging."""
        names = {value: name for name, value in self.inputs.items()}
        lines = [repr(value) for value in self.inputs.values()]
        for node in self.nodes():
            names.update({value: f"v{len(names) + at}" for at, value in enumerate(node.outputs)})
            args, keywords = substituted([node.args, node.keywords], names)
            results = ", ".join(f"{names[value]}{show_shape(value.shape)}" for value in node.outputs)
            keys = " ".join(stored.key for stored in node.weights.values())
            lines.append(f"{node.call.path}: {results} = {node.op} {args} {keywords or ''} {keys}".rstrip())
        return "\n".join([*lines, str(substituted(self.outputs, names)), *map(str, self.requirements)])

    def _seen_as(self, type: DraftType) -> DraftType:
        if self.has_batch or not (type.has_batch or type.features is not None):
            return type
        return self._builder.state.type(type.shape, type.dtype, None, False)

    def _solved(self, node: Node) -> list[Tensor]:
        spelling, positional = _spelt(node)
        if (operator := _REGISTRY.find(spelling)) is None:
            raise Untranslatable(f"the language has no `{node.op}`")
        tensors = {value: value.tensor for value in node.inputs}
        request = Request(Site(node.span), *substituted([positional, node.keywords], tensors))
        reporter = self._builder.state.reporter = type(self._builder.state.reporter)()
        try:
            form = chosen_form(operator, request) if operator.second_form_with else operator
            results = self._builder.call_operator(form, request)
        except AlreadyReported:
            results = []
        for found in reporter.diagnostics:
            if found.severity == "error":
                raise Untranslatable(found.message, found)
        return results


def _spelt(node: Node) -> tuple[str, list[Any]]:
    """The operator's name in the registry, and its positional arguments."""
    if node.op in SIGNS:
        left, right = ("tensor" if isinstance(side, Value) else "number" for side in node.args)
        return f"{left} {node.op} {right}", node.args[:: -1 if left == "number" else 1]
    if node.op == "[]":
        x, items = node.args
        indices = [item for item in items if isinstance(item, Value)]
        marked = tuple(TENSOR_INDEX if isinstance(item, Value) else item for item in items)
        return "tensor[indices]" if indices else "tensor[items]", [x, *indices, marked]
    return _UNARY.get(node.op, node.op), node.args


def name_of_dtype(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(value: Value) -> bool:
    return value.dtype in FLOATS


def values_in(item: Any) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, list | tuple):
        for each in item:
            if not isinstance(each, int | float):
                yield from values_in(each)


def substituted(item: Any, replacements: Mapping[Value, Any]) -> Any:
    """A copy of arguments, with other things in the place of some values."""
    if isinstance(item, Value):
        return replacements.get(item, item)
    if isinstance(item, dict):
        return {key: substituted(each, replacements) for key, each in item.items()}
    if isinstance(item, list | tuple):
        return type(item)([substituted(each, replacements) for each in item])
    return item


def sizes_in(item: Any) -> Iterator[Dim]:
    """The formulas among arguments."""
    if isinstance(item, Poly):
        yield item
    elif isinstance(item, slice):
        yield from sizes_in((item.start, item.stop))
    elif isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from sizes_in(each)


def upstream(*values: Value, known: Mapping[Node, object] | None = None) -> list[Node]:
    """The nodes that these values come from, each after its inputs. It stops at the `known` ones."""
    done: dict[Node, None] = {}
    entered: set[Node] = set()
    pending = [value.node for value in reversed(values) if value.node]
    while pending:
        node = pending[-1]
        if node in entered or (known and node in known):
            pending.pop()
            if node in entered:
                done[node] = None
        else:
            entered.add(node)
            pending += [
                value.node for value in reversed(node.inputs) if value.node and value.node not in entered
            ]
    return list(done)
