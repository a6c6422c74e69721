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


def copy_helpers(library: Library, graph: Graph, stepping: Stepping) -> dict[str, str]:
    """Copies the torch code that the model's own lines may use. Gives its names in the generated file."""
    cache, decoding = ["Cache", "stepping", "select_positions"], []
    if stepping.once:
        cache.append("once")
    if any(stepping.time not in tensor.shape for tensor in graph.inputs.values()):
        cache.append("require_unchanged")
    if graph.optional:
        cache.append("require_given_alike")
    if _requirements_on(graph, stepping.time):
        cache.append("require_room")
    if roles := _roles(graph, stepping):
        decoding += ["Prompts", "Sampler", "append_tokens", "PromptMasks" if roles.masks else "prompt_rows"]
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


class _Roles(NamedTuple):
    """What a language model's inputs and outputs are for."""

    ids: Value
    masks: list[Value]
    logits: str


def _roles(graph: Graph, stepping: Stepping) -> _Roles | None:
    stepped = [tensor for tensor in graph.inputs.values() if stepping.time in tensor.shape]
    ids = [t for t in stepped if t.type.dtype in DTYPE_CLASSES["index"] and len(t.shape) == 2]
    masks = [t for t in stepped if t.type.dtype == "bool" and len(t.shape) == 2]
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
    return _Roles(ids[0], masks, scores[0]) if len(scores) == 1 else None


class GenerationWriter:
    def __init__(self, graph: Graph, stepping: Stepping, model: ModuleClass, guard: str) -> None:
        self.graph, self.stepping, self.helpers = graph, stepping, model.file.helpers
        self.library = model.file.library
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
        self.required, self.parameters = (
            ", ".join(required),
            ", ".join(f"{name}: Tensor" for name in required),
        )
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
                '"""An empty cache for `step`, with room for `capacity` positions. It grows as needed."""',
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
        batch, count = f"{name}.shape[0]", f"{name}.shape[{first.shape.index(time)}]"

        def ordinary(value: str, tensor: Value) -> str:
            axis = "" if tensor.shape[1] == time else f", {tensor.shape.index(time)}"
            return f"{helpers['select_positions']}({value}, {cache}{axis}).clone()"

        outputs = self.graph.outputs
        items = (f"{literal(key)}: {ordinary(f'{result}[{literal(key)}]', t)}" for key, t in outputs.items())
        returned = f"{{{', '.join(items)}}}" if len(outputs) > 1 else ordinary(result, *outputs.values())
        checks = [f"{self.guard}({self.required}{self.keywords})"]
        if self.optional:
            checks.append(f"{helpers['require_given_alike']}({cache}{self.keywords})")
        if constant := [name for tensor, name in self.tensors.items() if time not in tensor.shape]:
            named = ", ".join(f"{name}={name}" for name in constant)
            checks.insert(0, f"{helpers['require_unchanged']}({cache}, {named})")
        if "require_room" in helpers:
            checks.append(f"{helpers['require_room']}({cache}, {count})")
        parameters = (
            f"{self.parameters}, {cache}: {helpers['Cache']}{self.defaults}, *, {last_only}: bool = False"
        )
        arguments = f"{cache}, {batch}, {count}, {last_only}, states={self.stepping.states}"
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
        roles = _roles(self.graph, self.stepping)
        if roles is None:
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
        others = {t: names.claim(name) for t, name in self.tensors.items() if t is not roles.ids}
        cuda_graph, step, masks, rows, sampler, new = map(
            names.claim, ("cuda_graph", "step", "masks", "rows", "sampler", "new")
        )
        # A replay would skip whatever a plugin does in Python.
        are_built_in = all(layer.operator.is_built_in for _, layer in layers_in(self.graph.root))
        parameters = [
            "self",
            f"ids: {helpers['Prompts']}",
            *(f"{name}: {declaration}" for name, declaration in _SAMPLING.items()),
            "*",
            *(
                f"{name}: {helpers['Prompts']} | None = None" if tensor in roles.masks else f"{name}: Tensor"
                for tensor, name in others.items()
            ),
            f"generator: {stock('torch.Generator')} | None = None",
            f"{cuda_graph}: bool = {are_built_in}",
        ]
        vocab = next(size for size in self.graph.outputs[roles.logits].shape[1:] if isinstance(size, int))
        can_pad = "decode_padded" in helpers
        lines = [
            '"""The prompts, [B, T] or a list, and their continuations. A temperature of 0 is greedy."""',
            f"{sampler} = {helpers['Sampler']}({', '.join(_SAMPLING)}, {vocab}, generator)",
        ]
        if roles.masks:
            given = ", ".join(f"{literal(others[mask])}: {others[mask]}" for mask in roles.masks)
            padding = literal([others[mask] for mask in self._padding_masks(roles)])
            options = "" if can_pad else ', side="right"'
            if inverted := [others[mask] for mask in roles.masks if self._is_inverted(mask)]:
                options += f", inverted={literal(inverted)}"
            lines.append(f"{masks} = {helpers['PromptMasks']}(ids, {{{given}}}, padding={padding}{options})")
            rows = f"{masks}.rows"
        elif self.limits:
            lines.append(f"{rows} = {helpers['prompt_rows']}(ids)")
        else:
            rows = f"{helpers['prompt_rows']}(ids)"
        if self.limits:
            lines.append(f"{helpers['require_room_to_generate']}({rows}, {sampler}, {min(self.limits)})")
        parts = {mask: f"{masks}.part({literal(others[mask])}, ids, cache)" for mask in roles.masks}
        inputs = [
            (others | parts).get(t, "ids") for t, name in self.tensors.items() if name not in self.optional
        ]
        # The prompts have been rid of their padding, so a mask that tells only that has nothing left to hide.
        keywords = [
            f"{self.tensors[mask]}=None if {others[mask]} is None else {parts[mask]}"
            for mask in roles.masks
            if self.tensors[mask] in self.optional and self._padding_masks(roles) != [mask]
        ]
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
        if can_pad:
            lines.append(f"{new} = {helpers['decode_padded']}(self, {step}, {rows}, {sampler}, {cuda_graph})")
        else:
            lines.append(f"{new} = {helpers['decode_staggered']}(self, {step}, {rows}, {sampler})")
        lines.append(f"return {helpers['append_tokens']}(ids, {new}, {sampler}.stops)")
        return {f"generate({', '.join(parameters)}) -> {helpers['Prompts']}": lines}

    def _padding_masks(self, roles: _Roles) -> list[Value]:
        """The masks that tell tokens from padding. Any other may mean anything, such as a token's type."""
        named = [mask for mask in roles.masks if mask.name == _PADDING]
        return named or [mask for mask in roles.masks if len(self._shown_by(mask)) == 1]

    def _is_inverted(self, mask: Value) -> bool:
        """Whether it is True at padding, as in `attention(mask=~mask)`."""
        return mask.name != _PADDING and self._shown_by(mask) == {False}

    def _shown_by(self, mask: Value) -> set[bool]:
        return set(_values_that_show(self.graph.root, {mask: True}))
