"""Writes the methods that `generate=True` adds to a model."""

import os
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
from netdsl.ir.nodes import Value
from netdsl.ir.walking import layers_in
from netdsl.operators.pattern import DTYPE_CLASSES, FLOATS
from netdsl.operators.registry import is_built_in
from netdsl.shapes.requirements import Requirement

_SAMPLING = {
    "max_new_tokens": "int",
    "temperature": "float = 0.0",
    "top_k": "int | None = None",
    "top_p": "float | None = None",
    "eos": "int | list[int] | None = None",
}


def copy_helpers(library: Library, graph: Graph, stepping: Stepping) -> dict[str, str]:
    """Copies the torch code that the model's own lines may use. Gives its names in the generated file."""
    cache = ["Cache", "wanted", *["once"] * bool(stepping.once)]
    decoding = ["stepping"]
    if roles := _roles(graph, stepping):
        decoding += ["Sampler", "continued", *["mask_for"] * bool(roles.masks)]
    folder = os.path.dirname(import_module("netdsl.ops").__file__ or "")
    files = {"cache": cache, "decoding": decoding}
    return {name: library.name(f"impl/{file}.py:{name}", folder) for file in files for name in files[file]}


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
        and tensor.shape[0] == ids[0].shape[0]
        and [type(size) for size in tensor.shape[1:] if size != stepping.time] == [int]
    ]
    scores = ["logits"] if "logits" in scores else scores
    return _Roles(ids[0], masks, scores[0]) if len(scores) == 1 else None


class GenerationWriter:
    def __init__(self, graph: Graph, stepping: Stepping, model: ModuleClass, guard: str) -> None:
        self.graph, self.stepping, self.helpers = graph, stepping, model.file.helpers
        self.library = model.file.library
        self.body = body = ModuleClass(model.name, [graph.root], False, model.file, has_cache=True)
        body.columns.free_variables = FreeSizes(
            graph, body.tensors, body.locals, body.columns.sizes.__setitem__
        )
        self.returns = "dict[str, Tensor]" if len(graph.outputs) > 1 else "Tensor"
        self.inputs = ", ".join(body.tensors.values())
        self.parameters = ", ".join(f"{name}: Tensor" for name in body.tensors.values())
        self.parameters += f", {body.cache}: {self.helpers['Cache']}"
        # Other conditions on the length hold for whole sequences, not for the pieces that a step reads.
        on_time = [found for found in graph.requirements if str(stepping.time) in found.symbols]
        self.limits = [found.right for found in on_time if self._is_limit(found)]
        self.guard, self.functions = guard, list[list[str]]()
        if len(self.limits) < len(on_time):
            self.guard = self.library.namespace.claim("check_step_inputs")
            relaxed = graph._replace(requirements=tuple(r for r in graph.requirements if r not in on_time))
            self.functions = [guard_function(relaxed, self.guard, body.tensors, self.library.namespace.taken)]

    def _is_limit(self, requirement: Requirement) -> bool:
        left, relation, right, modulus = requirement
        return left == self.stepping.time and relation == "<=" and isinstance(right, int) and not modulus

    def methods(self) -> dict[str, list[str]]:
        """The lines of each method, by its signature."""
        cache, longest = self.helpers["Cache"], "".join(f", longest={limit}" for limit in self.limits)
        return {
            f"new_cache(self, capacity: int = 0) -> {cache}": [
                '"""An empty cache for `step`, with room for `capacity` positions. It grows as needed."""',
                f"return {cache}(self, capacity{longest})",
            ],
            **self._step(),
            f"_step(self, {self.parameters}) -> {self.returns}": self.body.forward_lines(
                list(self.graph.outputs)
            ),
            **self._generate(),
        }

    def _names(self) -> Namespace:
        return Namespace({*self.library.namespace.taken, *self.body.tensors.values(), str(self.body.cache)})

    def _step(self) -> dict[str, list[str]]:
        names, cache, time = self._names(), self.body.cache, self.stepping.time
        last_only, result = names.claim("last_only"), names.claim("result")
        first, name = next(item for item in self.body.tensors.items() if time in item[0].shape)
        sizes = f"{name}.shape[0], {name}.shape[{first.shape.index(time)}]"

        def ordinary(value: str, tensor: Value) -> str:
            axis = tensor.shape.index(time)
            return f"{self.helpers['wanted']}({value}, {cache}{f', {axis}' * (axis != 1)}).clone()"

        outputs = self.graph.outputs
        items = (f"{literal(key)}: {ordinary(f'{result}[{literal(key)}]', t)}" for key, t in outputs.items())
        returned = f"{{{', '.join(items)}}}" if len(outputs) > 1 else ordinary(result, *outputs.values())
        states = self.stepping.states
        return {
            f"step(self, {self.parameters}, *, {last_only}: bool = False) -> {self.returns}": [
                '"""The results at the next positions of the sequence whose start the cache has read."""',
                f"{self.guard}({self.inputs})",
                f"with {self.helpers['stepping']}(self, {cache}, {sizes}, {last_only}, states={states}):",
                *indented([f"{result} = self._step({self.inputs}, {cache})"]),
                "# A copy is an ordinary tensor, which can be changed outside inference mode.",
                f"return {returned}",
            ]
        }

    def _generate(self) -> dict[str, list[str]]:
        roles = _roles(self.graph, self.stepping)
        if roles is None:
            message = (
                "generate needs one input of ids [B, T] and one output of logits [B, T, vocab]; use step"
            )
            return {
                "generate(self, *_: object, **__: object) -> Tensor": [f"raise TypeError({literal(message)})"]
            }
        helpers, stock = self.helpers, self.library.stock
        names = Namespace({*self.library.namespace.taken, *_SAMPLING, "ids", "generator", "cache", "pick"})
        others = {t: names.claim(name) for t, name in self.body.tensors.items() if t is not roles.ids}
        cuda_graph = names.claim("cuda_graph")
        # A replay would skip whatever a plugin does in Python.
        are_built_in = all(is_built_in(type(layer.operator)) for _, layer in layers_in(self.graph.root))
        masked = {mask: f"{helpers['mask_for']}({others[mask]}, ids, cache)" for mask in roles.masks}
        arguments = ", ".join((others | masked).get(tensor, "ids") for tensor in self.body.tensors)
        parameters = [
            "self",
            "ids: Tensor",
            *(f"{name}: {declaration}" for name, declaration in _SAMPLING.items()),
            "*",
            *(f"{name}: Tensor" for name in others.values()),
            f"generator: {stock('torch.Generator')} | None = None",
            f"{cuda_graph}: bool = {are_built_in}",
        ]
        key = f"[{literal(roles.logits)}]" * (len(self.graph.outputs) > 1)
        vocab = next(size for size in self.graph.outputs[roles.logits].shape[1:] if isinstance(size, int))
        continued = helpers["continued"]
        logits, last_only = names.claim("last_logits"), self._names().claim("last_only")
        return {
            f"generate({', '.join(parameters)}) -> Tensor": [
                '"""The prompt `ids` and its continuation. A temperature of 0 is greedy."""',
                "",
                f"def {logits}(ids: Tensor, cache: {helpers['Cache']}) -> Tensor:",
                *indented([f"return self.step({arguments}, cache, {last_only}=True){key}"]),
                "",
                f"pick = {helpers['Sampler']}(temperature, top_k, top_p, generator)",
                f"return {continued}(self, {logits}, ids, max_new_tokens, pick, eos, {vocab}, {cuda_graph})",
            ]
        }
