"""Tells `torch.export` which sizes a network takes, and holds the traced program to them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, product
from typing import Any, TypeAlias

import sympy  # type: ignore[import-untyped]
import torch
from torch._guards import detect_fake_mode
from torch.export import Dim, ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges

from netdsl.ir.graph import Graph
from netdsl.ir.walking import layers_in
from netdsl.shapes.dims import Poly, evaluate, floors, symbol
from netdsl.shapes.requirements import Requirement
from netdsl.shapes.sampling import sample_sizes

#: Where the search for sizes to try a traced program's assumptions on starts.
_PROBES = (1, 2, 3, 4, 5, 8, 64, 1000, 100_000)
_MOST_CORNERS = 32
#: Assertions, each with the first sizes at which it fails.
Broken: TypeAlias = dict[torch.fx.Node, dict[str, int]]


def tracing_sizes(graph: Graph) -> dict[str, int] | None:
    attempts = product((_roomy_requirements(graph), graph.requirements), (3, 1))
    found = (sample_sizes(graph.free, requirements, start) for requirements, start in attempts)
    return next((sizes for sizes in found if sizes is not None), None)


def _roomy_requirements(graph: Graph) -> list[Requirement]:
    """torch cannot trace an axis that may be 1 and may be more, so tracing keeps all free axes above 1."""
    types = [tensor.type for tensor in graph.inputs.values()]
    types += [found for _, layer in layers_in(graph.root) for found in layer.result_types]
    axes = dict.fromkeys(size for found in types for size in found.shape if isinstance(size, Poly))
    # A count of patches is a product of axes that only the layer itself sees.
    hidden: list[Any] = [Poly({(floor,): 1}) for size in axes for floor in floors(size)]
    hidden += [r.left // r.modulus for r in graph.requirements if r.modulus]
    bounded = {r.left for r in graph.requirements if r.relation == ">=" and not r.modulus and _exceeds_one(r)}
    sizes = [size for size in dict.fromkeys([*axes, *hidden]) if size not in bounded]
    return [*graph.requirements, *(Requirement(size, ">=", 2) for size in sizes)]


def _exceeds_one(bound: Requirement) -> bool:
    return isinstance(bound.right, int) and bound.right > 1


def _least(name: str, requirements: Sequence[Requirement]) -> int | None:
    sizes = sample_sizes([name], [found for found in requirements if found.symbols == [name]], start=1)
    return sizes[name] if sizes else None


def dynamic_shapes(graph: Graph) -> list[dict[int, Any]]:
    """The argument of that name to `torch.export.export`: a `Dim` for each axis that is not fixed."""
    roomy = _roomy_requirements(graph)
    free = {name: _free_dimension(name, graph.requirements, _least(name, roomy)) for name in graph.free}
    return [
        {axis: _axis(size, free) for axis, size in enumerate(tensor.shape) if isinstance(size, Poly)}
        for tensor in graph.inputs.values()
    ]


def _free_dimension(name: str, requirements: Sequence[Requirement], least: int | None) -> Any:
    """What a `Dim` cannot say, such as `H * W <= 64`, is traced from the model's own check of its inputs."""
    own = [(r, r.right) for r in requirements if r.left == symbol(name) and isinstance(r.right, int)]
    bounds = {r.relation: right for r, right in own if not r.modulus}
    step, rest = next(((r.modulus, right) for r, right in own if r.modulus and r.relation == "=="), (1, 0))
    if least is None or least == bounds.get("<="):
        least = bounds.get(">=", rest or step)
    high = (bounds["<="] - rest) // step if "<=" in bounds else None
    return _scaled(Dim(name if step == 1 else f"_{name}", min=(least - rest) // step, max=high), step, rest)


def _axis(size: Poly, free: Mapping[str, Any]) -> Any:
    name = min(size.symbols)
    factor, offset = size.terms.get((name,), 0), size.terms.get((), 0)
    is_linear = factor > 0 and size == factor * symbol(name) + offset
    return _scaled(free[name], factor, offset) if is_linear else Dim.DYNAMIC


def _scaled(dim: Any, factor: int, offset: int) -> Any:
    dim = dim * factor if factor != 1 else dim
    return dim + offset if offset else dim


def admit_axes_of_one(program: ExportedProgram, graph: Graph) -> None:
    """Widens a traced program to the network's least sizes. At 1, only strides differ from the trace."""
    least = {name: _least(name, graph.requirements) or 1 for name in graph.free}
    for values in _symbol_values(program, graph, least):
        for size, span in program.range_constraints.items():
            if size.free_symbols <= values.keys():
                lower = min(span.lower, size.xreplace(values))
                program.range_constraints[size] = ValueRanges(lower, span.upper)
    usual = tracing_sizes(graph) or least
    corners = islice(product(*((least[name], usual[name]) for name in graph.free)), _MOST_CORNERS)
    mixed = (dict(zip(graph.free, corner, strict=True)) for corner in corners)
    allowed = [sizes for sizes in mixed if all(found.holds(sizes) for found in graph.requirements)]
    for node in _broken_assertions(program, graph, [*allowed, *_probes(graph, graph.requirements)]):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code(lambda node: not _is_size(node) or node.is_impure())
    program.graph_module.recompile()


def guard_divisibility(program: ExportedProgram, graph: Graph) -> None:
    """torch takes an axis of `16 * n` on trust, so these join the checks that a loaded program makes."""
    signature = program.module_call_graph[0].signature
    assert signature and signature.forward_arg_names
    names = {
        str(size): f"L[{argument!r}].size()[{axis}]"
        for argument, tensor in zip(signature.forward_arg_names, graph.inputs.values(), strict=True)
        for axis, size in enumerate(tensor.shape)
    }
    guards = [r.text(names) for r in graph.requirements if r.modulus and names.keys() >= set(r.symbols)]
    program._guards_code = [*getattr(program, "_guards_code", ()), *guards]


def pinned_axes(program: ExportedProgram, graph: Graph) -> list[str]:
    """The free axes that torch has tied to their traced size. Some of its ONNX rewrites do, in silence."""
    axes = _axes(program, graph)
    pinned = [declared for traced, declared in axes if traced.is_number]
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    mode = detect_fake_mode(values)
    if mode and (known := mode.shape_env) and not pinned:
        assumed: list[Any] = [*known.guards, *chain.from_iterable(known.deferred_runtime_asserts.values())]
        equations = [each.expr for each in assumed if isinstance(each.expr, sympy.Eq)]
        for sizes in _probes(graph, _roomy_requirements(graph)) if equations else ():
            for solution in _symbol_values(program, graph, sizes):
                for equation in filter(partial(_fails, values=solution), equations):
                    pinned += [size for traced, size in axes if traced.free_symbols & equation.free_symbols]
    return sorted(set(map(str, pinned)))


def _fails(condition: Any, values: Mapping[Any, Any]) -> bool:
    try:
        return condition.xreplace(values) is sympy.false
    except ZeroDivisionError:
        return True


def broken_assumptions(program: ExportedProgram, graph: Graph) -> Broken:
    """The assertions that fail at sizes which the network takes, though no axis is 1 there."""
    return _broken_assertions(program, graph, _probes(graph, _roomy_requirements(graph)))


def _probes(graph: Graph, requirements: Sequence[Requirement]) -> Iterator[dict[str, int]]:
    return filter(None, (sample_sizes(graph.free, requirements, start) for start in _PROBES))


def _broken_assertions(program: ExportedProgram, graph: Graph, probes: Iterable[dict[str, int]]) -> Broken:
    broken: Broken = {}
    if assertions := list(_assertions(program)):
        for sizes in probes:
            for values in _symbol_values(program, graph, sizes):
                for node, condition in assertions:
                    if node not in broken and _fails(condition, values):
                        broken[node] = sizes
    return broken


def _symbol_values(program: ExportedProgram, graph: Graph, sizes: Mapping[str, int]) -> list[dict[Any, Any]]:
    """What torch's own symbols come to at these sizes: one solution, or none."""
    equations = [traced - evaluate(declared, sizes) for traced, declared in _axes(program, graph)]
    return list(sympy.solve(equations, dict=True, check=False))


def _axes(program: ExportedProgram, graph: Graph) -> list[tuple[Any, Poly]]:
    """Each free axis of the inputs, in torch's symbols and in the network's."""
    names = program.graph_signature.user_inputs
    placeholders = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return [
        (traced.node.expr if isinstance(traced, torch.SymInt) else sympy.Integer(traced), declared)
        for node, tensor in zip(placeholders, graph.inputs.values(), strict=True)
        for traced, declared in zip(node.meta["val"].shape, tensor.shape, strict=True)
        if isinstance(declared, Poly)
    ]


def _assertions(program: ExportedProgram) -> Iterator[tuple[torch.fx.Node, Any]]:
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        if isinstance(node.args[0], torch.fx.Node) and _is_size(node.args[0]):
            yield node, node.args[0].meta["val"].node.expr


def _is_size(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
