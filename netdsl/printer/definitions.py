"""Decides which `def` serves each block, and gives the names that the whole file sees."""

import keyword
from collections import defaultdict
from collections.abc import Hashable
from graphlib import CycleError, TopologicalSorter

from netdsl.evaluator.builtins import BUILTINS
from netdsl.ir.graph import Graph
from netdsl.ir.names import RUN, Namespace, identifier, labelled
from netdsl.ir.nodes import Block, BlockCall, Call, Instance, OpCall
from netdsl.ir.walking import calls_in, walk
from netdsl.operators.validation import SETTINGS
from netdsl.printer.columns import Variables


class Definition:
    """The table shows a block's name, so blocks of one name share a `def` wherever they can."""

    def __init__(self, name: str, variable: str, signature: list[str]) -> None:
        #: It is called through `variable`, which is not its name if that means something else too.
        self.name, self.variable = name, variable
        #: Its parameters for tensors and borrowed instances.
        self.signature = signature
        self.optional: set[str] = set()
        self.blocks: dict[Block, int] = {}
        #: Its other parameters, once its body is written.
        self.variables = Variables((), Namespace(), {})

    @property
    def values(self) -> list[str]:
        return sorted(self.variables.columns, key=lambda name: name in self.variables.defaults)

    def parameters(self) -> list[str]:
        """As the `def` lists them. After one that some calls leave out, all have defaults."""
        found: list[str] = []
        for name in (*self.signature, *self.values):
            default = self.variables.defaults.get(name)
            if name in self.optional or (default is None and found and "=" in found[-1]):
                default = "None"
            found.append(name if default is None else f"{name}={default}")
        return found


class Definitions:
    def __init__(self, graph: Graph) -> None:
        self.root, self.calls = graph.root, list(walk(graph.root))
        self.outer: dict[Block, Block] = {}
        heights: dict[Block, int] = {}
        self._visit(graph.root, heights)
        families = self._families(heights)
        called = {
            call.kind for call in self.calls if isinstance(call, OpCall) and not call.target.operator.notation
        }
        #: What a `def` must not hide.
        self.needed = {*BUILTINS, *called, *graph.free, *graph.inputs}
        self.namespace = Namespace({*self.needed, *SETTINGS, "_"})
        variables = [self.namespace.claim(_spelt(blocks[0].name)) for blocks in families]

        #: The first block with each prefix. The others are further calls of a shared instance.
        self._first = {block.prefix: block for block in reversed(heights)}
        self._family = {block: at for at, blocks in enumerate(families) for block in blocks}
        self._instances: dict[Hashable, str] = {}
        self._instances.update({(None, name): name for name in graph.externs})
        for call in self.calls:
            if call.shared:
                self.variable_of(call.shared)
        #: What a parameter must not hide.
        self._values = {*graph.free, *SETTINGS, *self._instances.values(), "_"}
        self._values |= {call.kind for call in self.calls if call.shared}

        #: Each comes after those that it calls.
        self.ordered: list[Definition] = []
        self.of: dict[Block, Definition] = {}
        for blocks, variable in zip(families, variables, strict=True):
            self._define(blocks, variable)

    def _visit(self, block: Block, heights: dict[Block, int]) -> int:
        inner = [call.block for call in calls_in(block.body) if isinstance(call, BlockCall)]
        self.outer.update(dict.fromkeys(inner, block))
        heights[block] = 1 + max([self._visit(each, heights) for each in inner], default=0)
        return heights[block]

    def _families(self, heights: dict[Block, int]) -> list[list[Block]]:
        """The blocks by name, callees first. Those that recurse are also told apart by how deep they go."""
        recursive: set[str] = set()
        while True:
            keys = {
                block: (block.name, heights[block] if block.name in recursive else 0) for block in self.outer
            }
            members: dict[tuple[str, int], list[Block]] = defaultdict(list)
            order: TopologicalSorter[tuple[str, int]] = TopologicalSorter()
            for block, key in keys.items():
                members[key].append(block)
                order.add(key)
                if self.outer[block] in keys:
                    order.add(keys[self.outer[block]], key)
            try:
                return [members[key] for key in order.static_order()]
            except CycleError as error:
                recursive.update(name for name, _ in error.args[1])

    def _define(self, blocks: list[Block], variable: str) -> None:
        name, made = _spelt(blocks[0].name), list[Definition]()
        signatures = {block: [*self.tensors(block), *self.borrowed(block)] for block in blocks}
        found: dict[tuple[str, ...], Definition] = {}
        for names in sorted(signatures.values(), key=len, reverse=True):
            if tuple(names) not in found:
                if not (wider := [each for each in made if _is_within(names, each.signature)]):
                    made.append(Definition(name, self.namespace.claim(name) if made else variable, names))
                found[tuple(names)] = wider[0] if wider else made[-1]
        for block, names in signatures.items():
            self.of[block] = definition = found[tuple(names)]
            definition.blocks[block] = len(definition.blocks)
            definition.optional.update(set(definition.signature) - set(names))
        self.ordered += made

    def tensors(self, block: Block) -> list[str]:
        """The names of a block's tensor parameters. A `def` has at least one."""
        first = self._first[block.prefix]
        values = (first if len(first.parameters) == len(block.parameters) else block).parameters
        namespace = Namespace()
        namespace.taken = set(self._values)
        return [namespace.claim(_spelt(value.name or "x")) for value in values] or [namespace.claim("x")]

    def borrowed(self, block: Block) -> list[str]:
        """The variables of shared instances that it must be given. It sees those of the top level."""
        inner = [each for each in block.borrowed if self.owner(each) is not self.root]
        return list(dict.fromkeys(map(self.variable_of, inner)))

    def owner(self, instance: Instance) -> Block:
        return self._first[instance.path.removesuffix(labelled(instance.name, instance.run))]

    def variable_of(self, instance: Instance) -> str:
        """It holds the instance, or if that has a run count, a list of those of its name."""
        name = labelled(instance.name, instance.run) if RUN in instance.name else instance.name
        key = self._family.get(self.owner(instance)), name
        if key not in self._instances:
            self._instances[key] = self.namespace.claim(_spelt(name))
        return self._instances[key]

    def callee(self, call: Call) -> str:
        return self.of[call.block].variable if isinstance(call, BlockCall) else call.kind

    def prefixes(self, block: Block) -> list[str]:
        return [block.prefix, *(self.prefixes(self.outer[block]) if block in self.outer else ())]


def _spelt(name: str) -> str:
    name = name if name.isidentifier() else identifier(name)
    return f"{name}_" if keyword.iskeyword(name) else name


def _is_within(names: list[str], signature: list[str]) -> bool:
    return names[0] == signature[0] and [name for name in signature if name in names] == names
