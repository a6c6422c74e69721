"""Writes one `nn.Module` class for a group of block calls with the same outline."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from netdsl.codegen.columns import Column, Columns
from netdsl.codegen.library import Library
from netdsl.codegen.names import Namespace, identifier
from netdsl.codegen.printing import ATOM, Code, Member, Part, Printer, Site, Use, called
from netdsl.codegen.statements import Item, Iterations, Statement
from netdsl.codegen.variables import ForwardWriter
from netdsl.graph.nodes import Block, Node, Operation, Shared, Step, Tensor, steps_in
from netdsl.graph.outline import Hole, Outliner, Stepping, Template
from netdsl.graph.reserved import MODULE_ATTRIBUTES


class ModuleClass:
    """The first of `blocks` gives the structure, and all of them the values."""

    def __init__(
        self, name: str, blocks: list[Block], is_shared: bool, file: "FileContext", *, has_cache: bool = False
    ) -> None:
        self.name, self.blocks, self.file = name, blocks, file
        self.block = block = blocks[0]
        self.locals = Namespace(file.library.namespace.taken)
        self.tensors = {
            tensor: self.locals.claim(identifier(tensor.name or "x")) for tensor in block.parameters
        }
        self.borrowed = {shared: self.locals.claim(shared.first.name) for shared in block.borrowed}
        #: The variable for the cache of a step, if this code is given one.
        self.cache = self.locals.claim("cache") if has_cache else None
        attributes = Namespace(
            {*file.library.namespace.taken, *MODULE_ATTRIBUTES, *(s.name for s in block.members)}
        )
        self.columns = Columns(blocks, is_shared, attributes, self.locals, self.tensors)
        self._lengths = Counter(step.name for step in block.members)

    def constructor_lines(self) -> list[str]:
        built: dict[str, list[str | None]] = {}
        for steps in zip(*(block.members for block in self.blocks), strict=True):
            built.setdefault(steps[0].name, []).append(self._construction(steps))
        looped = {step.name for step in self.block.members if step.run is not None}
        return [
            f"self.{name} = {self._module_list(modules) if name in looped else modules[0]}"
            for name, modules in built.items()
            if any(modules)
        ]

    def _module_list(self, modules: list[str | None]) -> str:
        stock = self.file.library.stock
        runs = [(code or f"{stock('nn.Identity')}()", len(list(group))) for code, group in groupby(modules)]
        items = [code if times == 1 else f"*({code} for _ in range({times}))" for code, times in runs]
        if len(runs) == 1 and len(modules) > 1:
            return f"{stock('nn.ModuleList')}{items[0][1:]}"
        return f"{stock('nn.ModuleList')}([{', '.join(items)}])"

    def _construction(self, steps: Sequence[Step]) -> str | None:
        step = steps[0]
        if step.block:
            child = self.file.classes[self.file.outliner.of_block(step.block)]
            arguments: list[str] = []
            for name, values in child.columns.constructor.values():
                code = str(self.columns.in_constructor([values[s.block] for s in steps if s.block], name))
                # A variable explains itself; a literal needs its keyword.
                is_positional = (
                    code[-1].isalpha()
                    and code not in ("True", "False", "None")
                    and "=" not in "".join(arguments)
                )
                arguments.append(code if is_positional else f"{name}={code}")
            return f"{child.name}({', '.join(arguments)})"
        template = self._template(step, None)
        if template.module is None:
            return None
        return str(self._printer(steps, self.columns.in_constructor, None).print(template.module))

    def _template(self, step: Step, site: Site | None) -> Template:
        assert step.operation is not None
        return self.file.outliner.template(step.operation, has_cache=site is None or site.cache is not None)

    def _printer(
        self, steps: Sequence[Step], source: Callable[[Column, str], Code], site: Site | None
    ) -> Printer:
        operation = steps[0].operation
        assert operation is not None
        values = [self._template(step, site).values for step in steps]

        def fill(hole: Hole, keyword: str | None) -> Code:
            column = [own[hole.number] for own in values]
            return source(column, keyword or (_argument_name(steps, column) if len(steps) > 1 else "size"))

        return Printer(self.file.library, operation.operator.folder, fill, steps[0].inputs, site)

    def forward_lines(self, keys: list[str] | None = None) -> list[str]:
        calls = zip(*(steps_in(block.body) for block in self.blocks), strict=True)
        items = self._items(self.block.body, calls)
        results = list(self.block.results)
        for at, tensor in enumerate(results if keys and self.file.outliner.optimize else ()):
            if len(tensor.shape) == 4:
                # Convolutions leave it channels-last in memory, on which the caller's `view` would fail.
                results[at] = Tensor(tensor.type, tensor.block)
                code = Code([Use(tensor, ATOM), ".contiguous()"])
                items.append(Statement(code, [results[at]], False, [list(map(str, tensor.shape))], -1))
        lines = ForwardWriter(self.locals, self.tensors, self._lengths).write(items, results, keys)
        return [f"{name} = {reading}" for reading, name in self.columns.sizes.items()] + lines

    def _items(self, body: list[Node], calls: Iterator[tuple[Step, ...]]) -> list[Item]:
        return [
            self._statement(next(calls))
            if isinstance(node, Step)
            else Iterations([self._items(iteration, calls) for iteration in node.iterations])
            for node in body
        ]

    def _statement(self, steps: Sequence[Step]) -> Statement:
        step, unpacks = steps[0], len(steps[0].outputs) > 1

        def source(column: Column, hint: str) -> Code:
            return self.columns.in_forward(column, hint, steps)

        module, stepping = self._module(step, step.shared), self.file.outliner.stepping
        if step.block:
            child = self.file.classes[self.file.outliner.of_block(step.block)]
            arguments: list[list[Part]] = [[Use(tensor)] for tensor in step.inputs]
            arguments += [self._module(shared.first, shared) for shared in step.block.borrowed]
            for name, values in child.columns.passed.values():
                arguments.append(source([values[s.block] for s in steps if s.block], name).parts)
            if self.cache and child.cache:
                arguments.append([f"{child.cache}={self.cache}"])
            if self.cache and stepping and step in stepping.once:
                module, arguments = [self.file.helpers["once"]], [module, [self.cache], *arguments]
            code = called(module, arguments)
        else:
            assert step.operation is not None
            site = Site(module, _port_arguments(step, step.operation), self.cache)
            code = self._printer(steps, source, site).print(self._template(step, site).code)
            unpacks |= step.operation.operator.declared.outputs[0].variadic
        if self.cache and stepping and step is stepping.head:
            code = code._replace(parts=[new for part in code.parts for new in self._wanted(part, stepping)])
        shapes = [
            [self.columns.name_for(sizes) for sizes in zip(*(t.shape for t in tensors), strict=True)]
            if len({len(tensor.shape) for tensor in tensors}) == 1
            else ["..."]
            for tensors in zip(*(s.outputs for s in steps), strict=True)
        ]
        return Statement(code, step.outputs, unpacks, shapes, step.statement)

    def _wanted(self, part: Part, stepping: Stepping) -> list[Part]:
        """Cuts a sequence down to the positions whose results the caller wants."""
        if not isinstance(part, Use) or stepping.time not in part.tensor.shape:
            return [part]
        axis = part.tensor.shape.index(stepping.time)
        rest = f", {self.cache}{f', {axis}' * (axis != 1)})"
        return [f"{self.file.helpers['wanted']}(", Use(part.tensor), rest]

    def _module(self, step: Step, shared: Shared | None) -> list[Part]:
        if shared and shared in self.borrowed:
            return [self.borrowed[shared]]
        kind = step.callee.name if step.callee else step.operation.operator.name if step.operation else ""
        return [Member(step.name, step.run, kind)]

    def signatures(self, returns: str | None = None) -> tuple[str, str]:
        """The `def` lines of the constructor and of `forward`, once both have been written."""
        stock = self.file.library.stock
        constructor = ["self", *(parameter.declaration for parameter in self.columns.constructor.values())]
        forward = ["self", *(f"{name}: {stock('Tensor')}" for name in self.tensors.values())]
        forward += [f"{name}: nn.Module" for name in self.borrowed.values()]
        forward += [parameter.declaration for parameter in self.columns.passed.values()]
        forward += [f"{self.cache}: {self.file.helpers['Cache']} | None = None"] if self.cache else []
        returns = returns or ["None", stock("Tensor"), "tuple[Tensor, ...]"][min(len(self.block.results), 2)]
        return (
            f"def __init__({', '.join(constructor)}) -> None:",
            f"def forward({', '.join(forward)}) -> {returns}:",
        )


class FileContext:
    """What the classes of one generated file share."""

    def __init__(self, library: Library, stepping: Stepping | None, optimize: bool) -> None:
        self.library = library
        self.outliner = Outliner(stepping, optimize)
        #: What the torch code for generation is called in this file.
        self.helpers: dict[str, str] = {}
        self.classes: dict[int, ModuleClass] = {}


def _argument_name(steps: Sequence[Step], column: Column) -> str:
    """A name for a positional value: that of the operator's argument, or pattern name, that it equals."""
    namespaces: list[dict[str, Any]] = [vars(step.operation.args) for step in steps if step.operation]
    names = (
        n for n in namespaces[0] if all(own.get(n) == v for own, v in zip(namespaces, column, strict=True))
    )
    name = next(names, "size")
    return {"C": "channels", "D": "width"}.get(name, name.lower())


def _port_arguments(step: Step, operation: Operation) -> list[list[Part]]:
    arguments: list[list[Part]] = []
    for port in operation.operator.declared.inputs:
        for tensor, name in zip(step.inputs, operation.ports, strict=True):
            if name.partition("[")[0] == port.name:
                arguments.append([f"{port.name}=", Use(tensor)] if port.optional else [Use(tensor)])
    return arguments
