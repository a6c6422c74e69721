"""Records a module that cannot be translated as one `extern` block."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from netdsl.importer.example import alike
from netdsl.importer.lifting.table import dtype_name
from netdsl.importer.other_sizes import nearest_sizes
from netdsl.importer.recording import Recorder, Unsupported, need_translated
from netdsl.importer.side_effects import kept_tensors, random_state_kept
from netdsl.importer.trace import ExternBlock, Trace, Value, upstream
from netdsl.ir.names import Namespace, identifier
from netdsl.operators.registry import built_in_versions
from netdsl.shapes.dims import Dim, Poly, evaluate

#: Sizes of its free dimensions, and the shapes of its results there.
Trial = tuple[Mapping[str, int], list[torch.Size]]
_FACTORS = (2, 3, 4, 8, 16, 32)


class CannotBeExtern(Unsupported):
    """The module around this one must be the block."""


def call_extern(
    recorder: Recorder,
    block: ExternBlock,
    forward: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    trace = recorder.trace
    outside = partial(CannotBeExtern, block.reason, trace.call, block.span)
    tensors = _positional_tensors(trace.call.module.forward, args, kwargs)
    # A block follows the mode of the program, so whatever sets another must be inside it.
    if not tensors or trace.call.module.training != trace.module.training:
        raise outside()
    values = [need_translated(recorder.bindings.value_of(tensor)) for tensor in tensors]
    with recorder.paused(), random_state_kept():
        with torch.no_grad():
            try:
                result = forward(*tensors)
            except RuntimeError:
                # A block runs unwatched, which not all code can do in a model without weights.
                if any(weight.is_meta for weight in trace.module.parameters()):
                    raise outside() from None
                raise
            results = list(result) if type(result) is tuple else [result]
            if not all(isinstance(each, torch.Tensor) for each in results):
                raise outside()
            trials = [(recorder.sizes.example, [each.shape for each in results])]
            trials += _trials(recorder, forward, tensors, values)
        shapes = [
            tuple(
                _formula(values, [(sizes, found[at][axis]) for sizes, found in trials])
                for axis in range(each.ndim)
            )
            for at, each in enumerate(results)
        ]
        if any(None in shape for shape in shapes):
            for size in (size for value in values for size in value.shape[1:]):
                recorder.sizes.fix(size, "an extern block's result has no formula for its size")
            raise outside()
        trace.span = trace.call.span
        types: Any = [(shape, dtype_name(each.dtype)) for shape, each in zip(shapes, results, strict=True)]
        node = trace.add_typed(_name(trace, block), types, *values)
        if next(trace.call.module.buffers(), None) is not None:
            trace.updates.append(node.outputs[0])
        for part in trace.call.module.modules():
            for _, tensor in kept_tensors(part):
                if not recorder.bindings.computed(tensor):
                    # Code outside the block that reads what it left behind must be inside too.
                    recorder.bindings.bind(tensor, recorder.bindings.untranslated(block.reason, tensor))
        results = [each.clone() for each in results]
        for tensor, value in zip(results, node.outputs, strict=True):
            value.is_constant = False
            recorder.bindings.bind(tensor, value)
    return tuple(results) if type(result) is tuple else results[0]


def check_nothing_shared(trace: Trace) -> None:
    """A block keeps the module's own tensors and the program has copies, so a tensor in both would split."""
    nodes = upstream(*trace.outputs.values(), *trace.updates)
    for name, block in trace.externs.items():
        module = trace.module.get_submodule(block.path)
        own = set(map(id, (*module.parameters(), *module.buffers())))
        user = next(
            (x for x in nodes if any(id(trace.tensors[w.key]) in own for w in x.weights.values())), None
        )
        call = next((node.call for node in nodes if node.op == name), None)
        if user and call:
            around = [each for each in call.lineage if each in user.call.lineage][-1]
            raise Unsupported(block.reason, around, block.span)


def _positional_tensors(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """The arguments, if they can be passed as tensors alone and in order."""
    if kwargs or not all(isinstance(each, torch.Tensor) for each in args):
        bound = inspect.signature(forward).bind(*args, **kwargs)
        for name, value in list(bound.arguments.items()):
            if not isinstance(value, torch.Tensor) and value is bound.signature.parameters[name].default:
                del bound.arguments[name]
        args = [] if bound.kwargs else bound.args
    return list(args) if all(isinstance(each, torch.Tensor) for each in args) else []


def _trials(
    recorder: Recorder, forward: Callable[..., Any], tensors: list[torch.Tensor], values: list[Value]
) -> Iterator[Trial]:
    """Changes one free dimension at a time, and fixes one that the module does not let change."""
    example, requirements = recorder.sizes.example, recorder.trace.requirements
    free = {
        name for value in values for size in value.shape if isinstance(size, Poly) for name in size.symbols
    }
    for name in [None, *sorted(free)]:
        for step in (2 * example[name], example[name] + 1, 3 * example[name] + 1) if name else (0, 0):
            sizes = nearest_sizes({**example, name: step} if name else example, requirements) or example
            shapes = [[evaluate(size, sizes) for size in value.shape] for value in values]
            try:
                result = forward(*map(alike, tensors, shapes))
            except Exception:  # Whatever it raises, it does not take this size.
                if name:
                    recorder.sizes.fix(Poly({(name,): 1}), "an extern block takes no other size")
                continue
            yield sizes, [each.shape for each in (result if type(result) is tuple else [result])]


def _formula(inputs: list[Value], seen: list[tuple[Mapping[str, int], int]]) -> Dim | None:
    """A declaration that agrees with every trial. `build` tries the module against it again."""
    sizes = [size for value in inputs for size in value.shape if isinstance(size, Poly)]
    scaled = [formula for size in sizes for factor in _FACTORS for formula in (size * factor, size // factor)]
    candidates = [seen[0][1], *sizes, *scaled, *(a * b for a in sizes for b in sizes)]
    return next((each for each in candidates if all(evaluate(each, at) == size for at, size in seen)), None)


def _name(trace: Trace, block: ExternBlock) -> str:
    for name, known in trace.externs.items():
        if known.path == block.path:
            return name
    name = identifier(
        block.path.replace(".", "_")
        if block.path[:1].isalpha()
        else f"module_{block.path.replace('.', '_')}".rstrip("_")
    )
    name = Namespace({*trace.externs, *trace.inputs}).claim(
        f"{name}_module" if built_in_versions(name) else name
    )
    trace.externs[name] = block
    return name
