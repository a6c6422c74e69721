"""Writes one `nn.Module` class for a group of block calls that are the same code."""

from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial
from typing import Any

from netdsl.analysis.causality import Stepping
from netdsl.analysis.likeness import Likeness
from netdsl.analysis.merging import Merged
from netdsl.analysis.variables import name_parameters
from netdsl.codegen.attributes import Constructor, Held, attribute
from netdsl.codegen.branches import branch_lines, typed
from netdsl.codegen.callees import Callees
from netdsl.codegen.chunked_loss import head_losses, read_alike, replace_calls
from netdsl.codegen.columns import Column, Columns
from netdsl.codegen.forward import CallCode, ForwardWriter
from netdsl.codegen.library import Library
from netdsl.codegen.printing import CallSite, Code, Member, Part, Printer, Use, called, port_arguments
from netdsl.codegen.recompute import needless_variants
from netdsl.ir.names import MODULE_ATTRIBUTES, Namespace, identifier, labelled
from netdsl.ir.nodes import Arm, Block, Call, Instance, OpCall, Operation, Value
from netdsl.ir.walking import arms_of, calls_in
from netdsl.operators.templates import Hole, Template, template_of

_TENSOR_KINDS = ("weight", "buffer")


class ModuleClass:
    """The first of `blocks` gives the structure, and all of them the values."""

    def __init__(
        self, name: str, blocks: list[Block], is_shared: bool, file: "FileContext", *, has_cache: bool = False
    ) -> None:
        self.name, self.blocks, self.file = name, blocks, file
        self.block = block = blocks[0]
        self.locals = Namespace(file.library.namespace.taken)
        self.tensors = name_parameters(block, self.locals)
        number = file.likeness.of_block(block) if file.optional_inputs else -1
        #: The parameters that may be None.
        self._optional = [
            value
            for slot, value in enumerate(block.parameters)
            if (number, slot) in file.optional_inputs or value in file.defaults
        ]
        self.borrowed = {
            shared: self.locals.claim(identifier(shared.name, "layer")) for shared in block.borrowed
        }
        #: The variable for the cache of a step, if this code is given one.
        self.cache = self.locals.claim("cache") if has_cache else None
        members = [call.label.partition(".")[0] for call in block.members]
        attributes = Namespace({*file.library.namespace.taken, *MODULE_ATTRIBUTES, *members})
        #: The constructor's parameters for the modules of externs.
        self.supplied: list[str] = []
        self.columns = Columns(blocks, is_shared, attributes, self.locals, self.tensors, self._optional)

    def constructor_lines(self, without: Container[str] = ()) -> list[str]:
        held = [
            Held(calls[0].name, calls[0].run, self._construction(calls), _list_class(calls[0]))
            for calls in zip(*(block.members for block in self.blocks), strict=True)
            if calls[0].name not in without
        ]
        return Constructor(self.file.library, self.columns.init).lines(held)

    def _construction(self, calls: Sequence[Call]) -> str | None:
        call = calls[0]
        if callee := self.file.callees.of(call):
            child = self.file.classes[self.file.likeness.of_block(callee.model)]
            arguments: list[str] = []
            for name, values in child.columns.constructor.values():
                code = str(self.columns.in_constructor(self._column(values, calls), name))
                # A variable explains itself; a literal needs its keyword.
                is_variable = code[-1].isalpha() and code not in ("True", "False", "None")
                is_positional = is_variable and "=" not in "".join(arguments)
                arguments.append(code if is_positional else f"{name}={code}")
            return f"{child.name}({', '.join(arguments)})"
        template = self._template(call, None)
        if template.module is None:
            return None
        return str(self._printer(calls, self.columns.in_constructor, None).print(template.module))

    def _column(self, values: dict[Block, Any], calls: Sequence[Call]) -> Column:
        """What each of the calls passes for a parameter of the class that they run."""
        return [values[callee.block] for call in calls if (callee := self.file.callees.of(call))]

    def _template(self, call: Call, site: CallSite | None) -> Template:
        assert isinstance(call, OpCall)
        return self.file.template(call.operation, has_cache=site is None or site.cache is not None)

    def _printer(
        self, calls: Sequence[Call], source: Callable[[Column, str], Code], site: CallSite | None
    ) -> Printer:
        operation = calls[0].target
        assert isinstance(operation, Operation)
        values = [self._template(call, site).values for call in calls]

        def fill(hole: Hole, keyword: str | None) -> Code:
            column = [own[hole.number] for own in values]
            return source(column, keyword or (_argument_name(calls, column) if len(calls) > 1 else "size"))

        return Printer(self.file.library, operation.operator.folder, fill, site)

    def forward_lines(self, keys: Sequence[Sequence[str]] = ()) -> list[str]:
        """`keys` names the results of the whole network, for each of its variants."""
        calls = zip(*(calls_in(block.body) for block in self.blocks), strict=True)
        counterparts = {alike[0]: alike for alike in calls}
        codes = {call: self._code(alike) for call, alike in counterparts.items()}
        lines = [f"{name} = {reading}" for reading, name in self.columns.sizes.items()]
        arms, undeclared = {}, []
        for at, arm in enumerate(self._arms()):
            # Convolutions leave an image channels-last in memory, on which the caller's `view` would fail.
            images = [value for value in arm.results if len(value.shape) == 4]
            block = self.block._replace(body=arm.body, results=arm.results)
            if self.file.chunks_losses and not self.cache:
                block = self._with_chunked_losses(block, counterparts, codes)
            writer = ForwardWriter(block, codes, Namespace(self.locals.taken), self._optional)
            contiguous = images if keys and self.file.optimize else []
            arms[arm] = writer.lines(self.tensors, keys[at] if keys else (), contiguous)
            undeclared += writer.undeclared
        if not self.block.branch:
            return lines + arms[arm]
        joined = branch_lines(self.block.branch, arms, self.tensors)
        return lines + typed(joined, undeclared, self.tensors.values(), self.locals)

    def _with_chunked_losses(
        self, block: Block, counterparts: dict[Call, tuple[Call, ...]], codes: dict[Call, CallCode]
    ) -> Block:
        """Each such loss takes its head's input, which leaves the head's own call dead. Adds to `codes`."""
        new: dict[Call, Call] = {}
        for found in head_losses(block):
            if all(read_alike(counterparts[call]) for call in found.calls):
                (part,) = self._module(0, found.calls[0])
                head = attribute(labelled(part.name, part.run)) if isinstance(part, Member) else str(part)
                loss = found.calls[-1]
                new[loss] = loss._replace(inputs=(found.calls[0].inputs[0], *loss.inputs[1:]))
                codes[new[loss]] = CallCode(found.code(self.file.library, head), False, codes[loss].shapes)
        return block._replace(body=replace_calls(block.body, new))

    def _arms(self) -> list[Arm]:
        return arms_of(self.block.branch or Arm(self.block.body, self.block.results))

    def _code(self, calls: Sequence[Call]) -> CallCode:
        """The code of a call, given its counterpart in each of the blocks."""
        call, unpacks = calls[0], len(calls[0].outputs) > 1

        def source(column: Column, hint: str) -> Code:
            return self.columns.in_forward(column, hint, calls)

        module, stepping = self._module(0, call), self.file.stepping
        if callee := self.file.callees.of(call):
            child = self.file.classes[self.file.likeness.of_block(callee.model)]
            arguments: list[list[Part]] = [["None" if slot is None else Use(slot)] for slot in callee.slots]
            arguments += [self._module(at, shared) for at, shared in enumerate(callee.block.borrowed, 1)]
            for name, values in child.columns.passed.values():
                arguments.append(source(self._column(values, calls), name).parts)
            if self.cache and child.cache:
                arguments.append([f"{child.cache}={self.cache}"])
            if self.cache and stepping and call in stepping.once:
                module, arguments = [self.file.helpers["once"]], [module, [self.cache], *arguments]
            code = called(module, arguments)
        else:
            assert isinstance(call, OpCall)
            site = CallSite(module, partial(self._port_arguments, call), self.cache)
            code = self._printer(calls, source, site).print(self._template(call, site).code)
            unpacks |= call.operation.operator.declared.outputs[0].variadic
        if self.cache and stepping and call is stepping.head:
            parts = [new for part in code.parts for new in self._selected(call, part, stepping)]
            code = code._replace(parts=parts)
        shapes = [
            [self.columns.name_for(sizes) for sizes in zip(*(t.shape for t in tensors), strict=True)]
            if len({len(tensor.shape) for tensor in tensors}) == 1
            else ["..."]
            for tensors in zip(*(each.outputs for each in calls), strict=True)
        ]
        return CallCode(code, unpacks, shapes)

    def _port_arguments(self, call: OpCall) -> list[list[Part]]:
        arguments = port_arguments(call.operation)
        for slot, port in enumerate(call.operation.ports):
            if call.inputs[slot] in self._optional and must_be_left_out(call.operation, port):
                arguments[slot] = [f"**{self.file.helpers['without_none']}(", *arguments[slot], ")"]
        return list(arguments.values())

    def _selected(self, call: Call, part: Part, stepping: Stepping) -> list[Part]:
        """Cuts a sequence down to the positions whose results the caller wants."""
        if not isinstance(part, Use) or stepping.time not in call.inputs[part.slot].shape:
            return [part]
        axis = call.inputs[part.slot].shape.index(stepping.time)
        rest = f", {self.cache})" if axis == 1 else f", {self.cache}, {axis})"
        return [f"{self.file.helpers['select_positions']}(", Use(part.slot), rest]

    def _module(self, number: int, layer: Call | Instance) -> list[Part]:
        instance = layer if isinstance(layer, Instance) else layer.shared
        if instance in self.borrowed:
            return [self.borrowed[instance]]
        return [Member(number, layer.name, layer.run, layer.kind)]

    def signatures(self, returns: str | None = None) -> tuple[str, str]:
        """The `def` lines of the constructor and of `forward`, once both have been written."""
        stock = self.file.library.stock
        constructor = ["self", *(parameter.declaration for parameter in self.columns.constructor.values())]
        constructor += [f"{name}: {stock('nn.Module')}" for name in self.supplied]
        forward = ["self"]
        for value, name in self.tensors.items():
            kind = f"{stock('Tensor')} | None" if value in self._optional else stock("Tensor")
            forward.append(f"{name}: {kind} = None" if value in self.file.defaults else f"{name}: {kind}")
        for shared, name in self.borrowed.items():
            forward.append(f"{name}: {'Tensor' if shared.kind in _TENSOR_KINDS else 'nn.Module'}")
        forward += [parameter.declaration for parameter in self.columns.passed.values()]
        forward += [f"{self.cache}: {self.file.helpers['Cache']} | None = None"] if self.cache else []
        kinds = ["None", stock("Tensor"), "tuple[Tensor, ...]"]
        returns = returns or " | ".join(dict.fromkeys(kinds[min(len(a.results), 2)] for a in self._arms()))
        return (
            f"def __init__({', '.join(constructor)}) -> None:",
            f"def forward({', '.join(forward)}) -> {returns}:",
        )


class FileContext:
    """What the classes of one generated file share."""

    def __init__(self, merged: Merged, library: Library, stepping: Stepping | None, optimize: bool) -> None:
        self.library, self.stepping, self.optimize = library, stepping, optimize
        #: Whether a head and its loss are written as one call.
        self.chunks_losses = False
        self.needless = needless_variants(merged.root) if optimize else set()
        #: Blocks that are the same code but for plain values share a class.
        self.likeness = Likeness(lambda operation: self.template(operation).code, self._mark)
        self.callees = Callees(merged, self.template)
        #: The class and slot of each input that some call passes None for.
        self.optional_inputs: set[tuple[int, int]] = set()
        #: The network's own optional inputs.
        self.defaults: set[Value] = set()
        self._templates: dict[tuple[Operation, bool], Template] = {}
        #: What the torch code for generation is called in this file.
        self.helpers: dict[str, str] = {}
        self.classes: dict[int, ModuleClass] = {}

    def _mark(self, call: Call) -> Hashable:
        """What a call's line depends on besides its layer."""
        callee, is_head = self.callees.of(call), self.stepping is not None and call is self.stepping.head
        return is_head, callee and (self.likeness.of_block(callee.model), callee.slots)

    def template(self, operation: Operation, *, has_cache: bool = True) -> Template:
        """The one place that chooses an operation's code. `has_cache` is False where none can be passed."""
        cached = self.stepping.cached.get(operation) if self.stepping and has_cache else None
        key = operation, cached is not None
        if key not in self._templates:
            lowering = cached or operation.operator.torch(operation.args)
            variants = operation.operator.optimized if self.optimize else {}
            kept = {plain: variant for plain, variant in variants.items() if variant not in self.needless}
            self._templates[key] = template_of(lowering, kept)
        return self._templates[key]


def must_be_left_out(operation: Operation, port: str) -> bool:
    """Whether an absent input cannot be passed as None. Every built-in module takes that for its mask."""
    operator = operation.operator
    return port in operator.optional_ports and not (port == "mask" and operator.is_built_in)


def _list_class(call: Call) -> str:
    if isinstance(call, OpCall) and call.operation.operator.is_tensor:
        return "BufferList" if call.operation.buffers else "nn.ParameterList"
    return "nn.ModuleList"


def _argument_name(calls: Sequence[Call], column: Column) -> str:
    """A name for a positional value: that of the operator's argument, or pattern name, that it equals."""
    namespaces: list[dict[str, Any]] = [
        vars(call.operation.args) for call in calls if isinstance(call, OpCall)
    ]
    names = (
        n for n in namespaces[0] if all(own.get(n) == v for own, v in zip(namespaces, column, strict=True))
    )
    name = next(names, "size")
    return {"C": "channels", "D": "width"}.get(name, name.lower())
