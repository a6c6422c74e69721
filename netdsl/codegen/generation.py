"""Writes the methods that `generate=True` adds to a model."""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

from netdsl.analysis.causality import Stepping
from netdsl.codegen.classes import ModuleClass
from netdsl.codegen.guards import FreeSizes, guard_function
from netdsl.codegen.library import Library
from netdsl.codegen.printing import literal
from netdsl.codegen.wrapping import indented
from netdsl.ir.graph import Graph
from netdsl.ir.names import Namespace
from netdsl.ir.nodes import Block, BlockCall, Value
from netdsl.ir.walking import arms_of, calls_in, layers_in
from netdsl.operators.pattern import DTYPE_CLASSES, FLOATS
from netdsl.shapes.dims import Poly
from netdsl.shapes.requirements import Requirement

_SAMPLING = {
    "max_new_tokens": "int",
    "temperature": "float = 0.0",
    "top_k": "int | None = None",
    "top_p": "float | None = None",
    "eos": "int | list[int] | None = None",
}
_PADDING = "keep"


def copy_helpers(library: Library, whole: Graph, graph: Graph, stepping: Stepping) -> dict[str, str]:
    """Copies the torch code that the model's own lines may use. Gives its names in the generated file.

    `graph` is the variant of the `whole` network that a step runs.
    """
    cache, decoding = ["Cache", "stepping", "select_positions"], []
    if stepping.once:
        cache.append("once")
    if any(stepping.time not in tensor.shape for tensor in graph.inputs.values()):
        cache.append("require_unchanged")
    if _requirements_on(graph, stepping.time):
        cache.append("require_room")
    if roles := _roles(whole, graph, stepping):
        decoding += ["Prompts", "Sampler", "prompt_rows"]
        if roles.masks:
            decoding.append("without_padding" if roles.only_tells_padding else "PromptMasks")
        decoding.append("decode_padded" if _can_pad(graph, stepping) else "decode_staggered")
        if _limits(graph, stepping.time):
            decoding.append("require_room_to_generate")
    folder = os.path.dirname(import_module("netdsl.ops").__file__ or "")
    files = {"cache": cache, "decoding": decoding}
    return {name: library.name(f"impl/{file}.py:{name}", folder) for file in files for name in files[file]}


def _requirements_on(graph: Graph, time: Poly) -> list[Requirement]:
    return [found for found in graph.requirements if str(time) in found.symbols]


def _limits(graph: Graph, time: Poly) -> list[int]:
    """The numbers that the length of the sequence must not exceed."""
    return [
        right
        for left, relation, right, modulus in graph.requirements
        if left == time and relation == "<=" and isinstance(right, int) and not modulus
    ]


def _can_pad(graph: Graph, stepping: Stepping) -> bool:
    """Whether every layer with a state skips padding, as the built-in ones do where each row has its own."""
    batch = next(tensor.shape[0] for tensor in graph.inputs.values() if stepping.time in tensor.shape)
    return all(
        layer.operator.is_built_in
        and all(result.has_batch for result in layer.result_types)
        and (
            not layer.operator.reads_values
            or all(result.shape[:1] == (batch,) for result in layer.result_types)
        )
        for layer in stepping.cached
    )


def _values_that_show(block: Block, showing: dict[Value, bool]) -> Iterator[bool]:
    """For each layer whose `mask` is made from an input: the value that the input has at a visible key.

    `showing` starts as that input with True, and gains the tensors that are made from it.
    """
    for call in calls_in(block.body):
        slots = [at for at, tensor in enumerate(call.inputs) if tensor in showing]
        if not slots:
            continue
        if isinstance(call, BlockCall):
            inner = {call.block.parameters[at]: showing[call.inputs[at]] for at in slots}
            yield from _values_that_show(call.block, inner)
            results = zip(call.outputs, call.block.results, strict=True)
            showing |= {output: inner[result] for output, result in results if result in inner}
            continue
        operator, value = call.operation.operator, showing[call.inputs[slots[0]]]
        yield from (showing[call.inputs[at]] for at in slots if call.operation.ports[at] == "mask")
        if operator.name == "bitwise_not":
            showing[call.outputs[0]] = not value
        elif operator.returns_view or operator.name in ("cast", "bitwise_and"):
            showing[call.outputs[0]] = value


class _Mask(NamedTuple):
    """An input of bool[B, T], or of ints that serve as one."""

    name: str
    #: It is False at padding, or True if it is inverted. Any other mask may mean anything.
    is_padding: bool
    is_inverted: bool
    #: Whether a step takes it. The prompts lose their padding, so a mask that tells only that can be absent.
    is_passed: bool = True


class _Roles(NamedTuple):
    """What a language model's inputs and outputs are for."""

    ids: Value
    masks: list[_Mask]
    logits: str

    @property
    def only_tells_padding(self) -> bool:
        return len(self.masks) == 1 and not (self.masks[0].is_passed or self.masks[0].is_inverted)


def _masks(whole: Graph, graph: Graph, time: Poly, ids: str) -> list[_Mask]:
    """A step does not take a mask that the program tests, so `generate` has one only to tell the padding."""
    shown = {
        name: {
            value
            for each in whole.graphs
            for value in _values_that_show(each.root, {each.inputs[name]: True})
        }
        for name, tensor in whole.inputs.items()
        if len(tensor.shape) == 2 and time in tensor.shape and name != ids
        if tensor.type.dtype == "bool" or name in graph.inputs
    }
    padding = [_PADDING] if _PADDING in shown else [name for name in shown if len(shown[name]) == 1]
    return [
        _Mask(
            name,
            is_padding=name in padding,
            is_inverted=name != _PADDING and shown[name] == {False},
            is_passed=name in graph.inputs and not (name in graph.optional and padding == [name]),
        )
        for name in shown
        if name in graph.inputs or name in padding
    ]


def _roles(whole: Graph, graph: Graph, stepping: Stepping) -> _Roles | None:
    stepped = [tensor for tensor in graph.inputs.values() if stepping.time in tensor.shape]
    ids = [t for t in stepped if t.type.dtype in DTYPE_CLASSES["index"] and len(t.shape) == 2]
    masks = [t for t in stepped if t.type.dtype == "bool" and len(t.shape) == 2]
    if len(ids) > 1:
        # A tokenizer's mask holds ints.
        masks += [t for t in ids if any(_values_that_show(graph.root, {t: True}))]
        ids = [t for t in ids if t not in masks]
    if len(ids) != 1 or len(masks) != len(stepped) - 1:
        return None
    scores = [
        name
        for name, tensor in graph.outputs.items()
        if tensor.type.dtype in FLOATS
        and tensor.shape[:1] == ids[0].shape[:1]
        and [type(size) for size in tensor.shape[1:] if size != stepping.time] == [int]
    ]
    scores = ["logits"] if "logits" in scores else scores
    name = next(name for name, tensor in graph.inputs.items() if tensor is ids[0])
    return _Roles(ids[0], _masks(whole, graph, stepping.time, name), scores[0]) if len(scores) == 1 else None


class GenerationWriter:
    def __init__(
        self, whole: Graph, graph: Graph, stepping: Stepping, model: ModuleClass, guard: str
    ) -> None:
        self.graph, self.stepping, self.helpers = graph, stepping, model.file.helpers
        self.library, self.roles = model.file.library, _roles(whole, graph, stepping)
        self.variables = {name: model.tensors[tensor] for name, tensor in whole.inputs.items()}
        block = model.block
        if block.branch:
            block = block._replace(**arms_of(block.branch)[0]._asdict(), branch=None)
        self.body = body = ModuleClass(model.name, [block], False, model.file, has_cache=True)
        #: The variables of the inputs that a step takes.
        self.tensors = {value: body.tensors[value] for value in graph.inputs.values()}
        self.optional = [self.tensors[graph.inputs[name]] for name in graph.optional]
        body.columns.free_variables = FreeSizes(
            graph, body.tensors, body.locals, body.columns.sizes.__setitem__
        )
        self.returns = "dict[str, Tensor]" if len(graph.outputs) > 1 else "Tensor"
        required = [name for name in self.tensors.values() if name not in self.optional]
        self.required = ", ".join(required)
        self.parameters = ", ".join(f"{name}: Tensor" for name in required)
        #: The optional ones follow the cache.
        self.keywords = "".join(f", {name}={name}" for name in self.optional)
        self.defaults = "".join(f", {name}: Tensor | None = None" for name in self.optional)
        # Other conditions on the length hold for whole sequences, not for the pieces that a step reads.
        on_time, self.limits = _requirements_on(graph, stepping.time), _limits(graph, stepping.time)
        self.guard, self.functions = guard, list[list[str]]()
        if len(self.limits) < len(on_time):
            self.guard = self.library.namespace.claim("check_step_inputs")
            relaxed = graph._replace(
                requirements=tuple(r for r in graph.requirements if r not in on_time), variants=()
            )
            self.functions = [guard_function(relaxed, self.guard, self.tensors, self.library.namespace.taken)]

    def methods(self) -> dict[str, list[str]]:
        """The lines of each method, by its signature."""
        cache, longest = self.helpers["Cache"], f", longest={min(self.limits)}" if self.limits else ""
        step, last_only = self._step()
        inner = f"_step(self, {self.parameters}, {self.body.cache}: {cache}{self.defaults}) -> {self.returns}"
        read = {value for call in calls_in(self.body.block.body) for value in call.inputs}
        absent = [name for value, name in self.body.tensors.items() if value in read - self.tensors.keys()]
        return {
            f"new_cache(self, capacity: int = 0) -> {cache}": [
                '"""An empty cache for `step`. It grows as needed, also past `capacity` positions."""',
                f"return {cache}(self, capacity{longest})",
            ],
            **step,
            inner: [
                *(f"{name} = None" for name in absent),
                *self.body.forward_lines([list(self.graph.outputs)]),
            ],
            **self._generate(last_only),
        }

    def _step(self) -> tuple[dict[str, list[str]], str]:
        """The method, and what it calls `last_only`."""
        # Callers pass these by keyword, so they give way only to the names of inputs.
        own = Namespace({*self.body.tensors.values(), *self.helpers.values(), self.guard})
        cache, last_only, model, result = map(own.claim, ("cache", "last_only", "model", "result"))
        helpers, time = self.helpers, self.stepping.time
        first, name = next(item for item in self.tensors.items() if time in item[0].shape)
        count = f"{name}.shape[{first.shape.index(time)}]"
        size = f"{name}.shape[:2]" if first.shape[1] == time else f"({name}.shape[0], {count})"

        def ordinary(value: str, tensor: Value) -> str:
            axis = "" if tensor.shape[1] == time else f", {tensor.shape.index(time)}"
            return f"{helpers['select_positions']}({value}, {cache}{axis}).clone()"

        outputs = self.graph.outputs
        items = (f"{literal(key)}: {ordinary(f'{result}[{literal(key)}]', t)}" for key, t in outputs.items())
        returned = f"{{{', '.join(items)}}}" if len(outputs) > 1 else ordinary(result, *outputs.values())
        checks = [f"{self.guard}({self.required}{self.keywords})"]
        if constant := [name for tensor, name in self.tensors.items() if time not in tensor.shape]:
            named = ", ".join(f"{name}={name}" for name in constant)
            checks.insert(0, f"{helpers['require_unchanged']}({cache}, {named})")
        if "require_room" in helpers:
            checks.append(f"{helpers['require_room']}({cache}, {count})")
        parameters = (
            f"{self.parameters}, {cache}: {helpers['Cache']}{self.defaults}, *, {last_only}: bool = False"
        )
        arguments = f"{cache}, {size}, {last_only}, {self.stepping.states}{self.keywords}"
        return {
            f"step(self, {parameters}) -> {self.returns}": [
                '"""The results at the next positions of the sequence whose start the cache has read."""',
                *checks,
                f"with {helpers['stepping']}(self, {arguments}) as {model}:",
                *indented([f"{result} = {model}._step({self.required}, {cache}{self.keywords})"]),
                "# A copy is an ordinary tensor, which can be changed outside inference mode.",
                f"return {returned}",
            ]
        }, last_only

    def _generate(self, last_only: str) -> dict[str, list[str]]:
        if (roles := self.roles) is None:
            message = (
                "generate needs one input of ids [B, T] and one output of logits [B, T, vocab]; use step"
            )
            return {
                "generate(self, *_: object, **__: object) -> Tensor": [f"raise TypeError({literal(message)})"]
            }
        helpers, stock = self.helpers, self.library.stock
        names = Namespace(
            {*self.library.namespace.taken, *_SAMPLING, "ids", "generator", "cache", "last_only"}
        )
        masks = {mask.name: mask for mask in roles.masks}
        others = {
            name: names.claim(variable)
            for name, variable in self.variables.items()
            if name in masks or self.graph.inputs.get(name, roles.ids) is not roles.ids
        }
        cuda_graph, options, step, held, rows, sampler = map(
            names.claim, ("cuda_graph", "extras", "step", "masks", "rows", "sampler")
        )
        # A replay would skip whatever a plugin does in Python.
        are_built_in = all(layer.operator.is_built_in for _, layer in layers_in(self.graph.root))
        parameters = [
            "self",
            f"ids: {helpers['Prompts']}",
            *(f"{name}: {declaration}" for name, declaration in _SAMPLING.items()),
            "*",
            *(
                f"{variable}: {helpers['Prompts']} | None = None" if name in masks else f"{variable}: Tensor"
                for name, variable in others.items()
            ),
            f"generator: {stock('torch.Generator')} | None = None",
            f"{cuda_graph}: bool = {are_built_in}",
            f"**{options}: {stock('Any')}",
        ]
        lines = [
            f'"""The prompts, [B, T] or a list, and their continuations. `{options}` are for the runtime."""'
        ]
        if roles.only_tells_padding:
            keep = others[roles.masks[0].name]
            unpadded = f"{helpers['without_padding']}({helpers['prompt_rows']}(ids), {literal(keep)}, {keep})"
            lines.append(f"{rows} = {unpadded}")
        elif masks:
            lines.append(f"{held} = {self._prompt_masks({others[name]: masks[name] for name in masks})}")
            rows = f"{held}.rows"
        else:
            lines.append(f"{rows} = {helpers['prompt_rows']}(ids)")
        vocab = next(size for size in self.graph.outputs[roles.logits].shape[1:] if isinstance(size, int))
        sampling = f"{rows}, {vocab}, {', '.join(_SAMPLING)}, generator, **{options}"
        lines.append(f"{sampler} = {helpers['Sampler']}({sampling})")
        if self.limits:
            lines.append(f"{helpers['require_room_to_generate']}({sampler}, {min(self.limits)})")
        inputs, keywords = [], []
        for name, tensor in self.graph.inputs.items():
            given = others.get(name, "ids")
            part = f"{held}.part({literal(given)}, ids, cache)"
            if name in masks and tensor.type.dtype != "bool":
                part += f".to({stock(f'torch.{tensor.type.dtype}')})"
            if name not in self.graph.optional:
                inputs.append(part if name in masks else given)
            elif masks[name].is_passed:
                keywords.append(f"{self.tensors[tensor]}=None if {given} is None else {part}")
        if len(inputs) > 1 or keywords or len(self.graph.outputs) > 1 or last_only != "last_only":
            arguments = ", ".join([*inputs, "cache", *keywords, f"{last_only}=last_only"])
            key = f"[{literal(roles.logits)}]" if len(self.graph.outputs) > 1 else ""
            lines += [
                "",
                f"def {step}(ids: Tensor, cache: {helpers['Cache']}, last_only: bool) -> Tensor:",
                *indented([f"return self.step({arguments}){key}"]),
                "",
            ]
        else:
            step = "self.step"
        if "decode_padded" in helpers:
            new = f"{helpers['decode_padded']}(self, {step}, {sampler}, {cuda_graph})"
        else:
            new = f"{helpers['decode_staggered']}(self, {step}, {sampler})"
        lines.append(f"return {sampler}.append(ids, {new})")
        return {f"generate({', '.join(parameters)}) -> {helpers['Prompts']}": lines}

    def _prompt_masks(self, masks: dict[str, _Mask]) -> str:
        """The call that reads the masks, which are given by their variables."""
        given = ", ".join(f"{literal(name)}: {name}" for name in masks)
        options = f"padding={literal([name for name, mask in masks.items() if mask.is_padding])}"
        if "decode_padded" not in self.helpers:
            options += ', side="right"'
        if inverted := [name for name, mask in masks.items() if mask.is_inverted]:
            options += f", inverted={literal(inverted)}"
        return f"{self.helpers['PromptMasks']}(ids, {{{given}}}, {options})"
