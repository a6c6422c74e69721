"""Puts the steps of a flat program into blocks, after the modules that ran them."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from torch import nn

from netdsl.diagnostics.source import Span
from netdsl.importer.trace import ModuleCall, Node
from netdsl.importer.writing.layers import prefixes
from netdsl.importer.writing.python_names import assigned_names, is_telling, snake_case
from netdsl.importer.writing.rolling import rolled
from netdsl.ir.names import Namespace, identifier
from netdsl.operators.registry import Registry
from netdsl.printer.from_graph import sharing_step
from netdsl.printer.merging import common_items, is_dropout
from netdsl.printer.outline import Body, Item, Repeat, Step, Tensor, in_families, is_light, steps_in

_FEWEST_ALONE = 6
_MOST_BRANCHES = 4


@dataclass(eq=False)
class _Group:
    """Steps that one call of a module ran in a row."""

    call: ModuleCall
    members: list["Step | _Group"] = field(default_factory=list)
    #: The steps at any depth.
    steps: list[Step] = field(default_factory=list)
    parameters: dict[str, Tensor] = field(default_factory=dict)
    results: list[Tensor] = field(default_factory=list)
    #: The step that calls it, if it has become a block.
    block: Step | None = None

    @property
    def inner(self) -> list["_Group"]:
        return [member for member in self.members if isinstance(member, _Group)]

    def contents(self) -> Iterator[Step]:
        for member in self.members:
            if isinstance(member, Step):
                yield member
            else:
                yield from [member.block] if member.block else member.contents()


class Grouping:
    def __init__(
        self,
        steps: Mapping[Step, Node],
        paths: Mapping[Step, str],
        homes: Mapping[Node, list[ModuleCall]],
        outputs: Iterable[Tensor],
    ) -> None:
        """`paths` has the path of each step that is a layer with weights."""
        self.paths = dict(paths)
        self.reads = Counter([*outputs, *(tensor for step in steps for tensor in step.inputs)])
        self.layers_under = Counter(prefix for path in paths.values() for prefix in prefixes(path))
        self.values = {
            x: y for step, node in steps.items() for x, y in zip(step.outputs, node.outputs, strict=False)
        }
        self.namespace = Namespace(operator.name for operator in Registry().operators())
        for step, node in steps.items():
            _name_after(node.span, step.outputs)
        self.root = _tree({step: homes[node] for step, node in steps.items()})
        for group in reversed(list(_under(self.root))):
            _name_after(group.call.span, self._edges(group)[1])
        for tensor, value in self.values.items():
            tensor.name = tensor.name or ("mask" if value.dtype == "bool" else None)

    def items(self) -> list[Item]:
        """Those of the whole network."""
        groups = list(_under(self.root))
        calls: dict[str, list[_Group]] = defaultdict(list)
        for group in groups:
            calls[group.call.path].append(group)
        closed = {group for twins in calls.values() if self._is_closed(twins) for group in twins}
        for group in [*reversed(groups), self.root]:
            parts = [x.members if isinstance(x, _Group) and x not in closed else [x] for x in group.members]
            group.members = [member for part in parts for member in part]
        inner = {group: group.inner for group in groups if group in closed}
        for family in in_families(
            inner, lambda group: _chain(group.call.module) or id(type(group.call.module))
        ):
            sequences = [self._sequence(group) for group in family]
            #: The name of each parameter, by the first step and port to read it.
            names: dict[Hashable, str] = {}
            for group in family:
                inputs, group.results = self._edges(group)
                group.parameters = self._parameters(group, inputs, names) if inputs and group.results else {}
            for cluster in _clusters(rolled(sequences), [_signature(group) for group in family]):
                self._define([family[at] for at in cluster], rolled([sequences[at] for at in cluster]))
        return rolled([self._sequence(self.root)])[0]

    def _is_closed(self, twins: list[_Group]) -> bool:
        """Whether a module can be a block: its calls run its own layers, all alike, and nothing else does."""
        call = twins[0].call
        library = type(call.module).__module__
        is_container = library.startswith("torch.nn.") and "transformer" not in library
        if (is_container and not _chain(call.module)) or len({group.call for group in twins}) < len(twins):
            return False
        paths = [self.paths[step] for group in twins for step in group.steps if step in self.paths]
        kinds = {tuple([(step.key, self.paths.get(step)) for step in group.steps]) for group in twins}
        is_own = all(path.startswith(f"{call.path}.") for path in paths)
        return is_own and len(paths) == self.layers_under[call.path] and (len(kinds) == 1 or not paths)

    def _sequence(self, group: _Group) -> list[Step]:
        steps = list(group.contents())
        for step in steps:
            if step in self.paths:
                step.label = self.paths[step].removeprefix(f"{group.call.path}." if group.call.path else "")
                step.tag = re.sub("[0-9]+", "#", step.label)
        return steps

    def _define(self, groups: list[_Group], sequences: list[list[Item]]) -> None:
        """Makes blocks of these calls, unless they read as well where they stand."""
        longest = max(sequences, key=len)
        named = sum(isinstance(item, Repeat) or item in self.paths for item in longest)
        has_loop = any(isinstance(item, Repeat) for item in longest)
        module = groups[0].call.module
        if _chain(module):
            # The text has it once for each attribute that holds one, however often their owners run.
            places = len({_place(group.call) for group in groups})
            is_worthwhile = places >= 2 and (places - 1) * len(longest) >= _FEWEST_ALONE
        elif len(groups) == 1:
            is_worthwhile = len(longest) >= _FEWEST_ALONE and not has_loop and named >= 2
            is_worthwhile = is_worthwhile and 2 * len(groups[0].steps) < len(self.root.steps)
        else:
            is_worthwhile = len(longest) >= 4 or named >= 2 or (named > 0 and len(longest) == 3 and has_loop)
        if not is_worthwhile or not all(group.parameters for group in groups):
            return
        family, name = object(), self._name(module, longest)
        for group, items in zip(groups, sequences, strict=True):
            steps, parameters, results = list(group.contents()), group.parameters, group.results
            numbered = {str(at): tensor for at, tensor in enumerate(results)}
            if len(groups) == 1 and parameters["x"] not in self.values:
                # An input of the network keeps its name.
                own = {"x": parameters["x"].name} if parameters["x"].name not in parameters else {}
                parameters = {own.get(key) or key: tensor for key, tensor in parameters.items()}
            body = Body(name, family, parameters, with_instances(items, steps), numbered)
            group.block = Step(body, dict(parameters), list(results))
            if layers := [step for step in steps if step in self.paths]:
                self.paths[group.block] = group.call.path
                if all(step.values.get("trainable") is False for step in layers):
                    group.block.values["trainable"] = False
                    for step in layers:
                        del step.values["trainable"]

    def _name(self, module: nn.Module, items: list[Item]) -> str:
        name = snake_case(type(module).__name__)
        if _chain(module):
            main = min(steps_in(items), key=is_light).target
            name = f"{main.name if main else name}_block"
        return self.namespace.claim(name, *([f"{name}_block"] if Registry().find(name) else []))

    def _edges(self, group: _Group) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that enter a group, and those that leave it."""
        reads = Counter(tensor for step in group.steps for tensor in step.inputs)
        made = dict.fromkeys(tensor for step in group.steps for tensor in step.outputs)
        return [x for x in reads if x not in made], [x for x in made if self.reads[x] > reads[x]]

    def _parameters(
        self, group: _Group, inputs: list[Tensor], names: dict[Hashable, str]
    ) -> dict[str, Tensor]:
        """The main one is `x`. Any other has the name of the port that reads it, or its name in `forward`."""
        ports: dict[Tensor, str] = {}
        places: dict[Tensor, Hashable] = {}
        for step in reversed(list(group.contents())):
            places.update({tensor: (step.key, at) for at, tensor in enumerate(step.inputs)})
            for port, tensor in list(step.tensors.items())[1:]:
                if isinstance(tensor, Tensor) and len(port) > 1:
                    ports[tensor] = port
        rank = len(group.results[-1].shape or ())
        main = min(inputs, key=lambda x: (len(x.shape or ()) != rank, x in ports))
        given = {value: name for name, value in group.call.arguments.items() if is_telling(name)}
        namespace, found = Namespace({"x"}), {"x": main}
        for tensor in inputs:
            if tensor is not main:
                name = given.get(self.values[tensor]) if tensor in self.values else None
                wish = names.setdefault(
                    places[tensor], identifier(ports.get(tensor) or name or tensor.name or "y")
                )
                found[namespace.claim(wish)] = tensor
        return found


def _chain(module: nn.Module) -> tuple[type, ...]:
    """For a `Sequential` of torch's own layers, their classes.

    A helper function often makes these where others would write a class.
    """
    layers = list(module.children()) if type(module) is nn.Sequential else []
    are_plain = all(type(x).__module__.startswith("torch.nn.") and not list(x.children()) for x in layers)
    has_weights = any(True for layer in layers for _ in layer.parameters())
    return tuple(map(type, layers)) if are_plain and has_weights else ()


def _place(call: ModuleCall) -> tuple[type, str]:
    """The class of the user's that holds a module, and the module's name there."""
    owners = (each for each in call.lineage[-2::-1] if type(each.module) is not nn.Sequential)
    owner = next(owners, call.lineage[0])
    return type(owner.module), call.path.removeprefix(owner.path)


def with_instances(items: list[Item], steps: Sequence[Step]) -> list[Item]:
    """The items, after a `shared(...)` for each module that several of their steps call."""
    calls: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        if step.label:
            calls[step.label].append(step)
    made = [sharing_step(each) for each in calls.values() if len(each) > 1]
    return [*rolled([made])[0], *items]


def _tree(lineages: Mapping[Step, list[ModuleCall]]) -> _Group:
    stack: list[_Group] = []
    for step, lineage in lineages.items():
        depth = 1
        while depth < min(len(stack), len(lineage)) and stack[depth].call is lineage[depth]:
            depth += 1
        del stack[depth:]
        for call in lineage[len(stack) :]:
            group = _Group(call)
            if stack:
                stack[-1].members.append(group)
            stack.append(group)
        stack[-1].members.append(step)
        for group in stack:
            group.steps.append(step)
    return stack[0]


def _under(group: _Group) -> Iterator[_Group]:
    for inner in group.inner:
        yield inner
        yield from _under(inner)


def _signature(group: _Group) -> set[str]:
    return {*group.parameters, f"{len(group.results)} results"}


def _clusters(sequences: list[list[Item]], parameters: list[set[str]]) -> list[list[int]]:
    """Variants share a `def` with a longer one that takes all their tensors and gives as many."""
    clusters: list[list[int]] = []
    known: dict[Hashable, list[int]] = {}
    for at in sorted(range(len(sequences)), key=lambda at: (-len(parameters[at]), -len(sequences[at]))):
        items = sequences[at]
        if (key := (*(item.key for item in items), frozenset(parameters[at]))) not in known:
            wider = (x for x in clusters if parameters[at] <= parameters[x[0]])
            near = (x for x in wider if _are_variants(sequences[x[0]], items))
            known[key] = next(near, [])
            clusters += [] if known[key] else [known[key]]
        known[key].append(at)
    return sorted(map(sorted, clusters))


def _are_variants(one: list[Item], other: list[Item]) -> bool:
    """Whether they have half of the shorter in common, and need few branches, fewer still with an `else`."""
    # A missing dropout needs no branch, as it is one with a rate of 0.
    one, other = ([x for x in each if not is_dropout(x)] for each in (one, other))
    pairs = [(-1, -1), *common_items(one, other), (len(one), len(other))]
    gaps = [(next_i - i > 1, next_j - j > 1) for (i, j), (next_i, next_j) in pairwise(pairs)]
    common, (shorter, longer) = len(pairs) - 2, sorted([len(one), len(other)])
    is_tangled = sum(map(any, gaps)) > _MOST_BRANCHES or sum(map(all, gaps)) > _MOST_BRANCHES // 2
    return 2 * common >= shorter and (common > 1 or longer <= 4) and not is_tangled


def _name_after(span: Span, tensors: list[Tensor]) -> None:
    if len(names := assigned_names(span)) == len(tensors):
        for tensor, name in zip(tensors, names, strict=True):
            tensor.name = name if is_telling(name) else None
