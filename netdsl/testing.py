"""Conformance checks: does the generated torch code do what the declarations say? They need torch."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from netdsl.api import Plugin, check_source, make_options
from netdsl.diagnostics.diagnostic import apply_edits
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source
from netdsl.ir.nodes import OpCall
from netdsl.ir.verifier import verify
from netdsl.ir.walking import calls_in, layers_in
from netdsl.network import Network
from netdsl.operators import traits
from netdsl.operators.arguments import Flag
from netdsl.operators.declaration import Operator
from netdsl.operators.validation import validate
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.dims import evaluate
from netdsl.shapes.sampling import sample_sizes


def check_operator(name: str, *, plugins: Iterable[Plugin] = ()) -> None:
    """Raises AssertionError unless an operator's code agrees with its declaration.

    Each example goes through `check_network`: as written, in the other dtypes, and with each flag flipped
    and each choice and `sample` value passed. A variation that the checker refuses is passed over.
    """
    options = make_options(plugins=plugins)
    operator = options.registry.find(name)
    _expect(operator is not None, " ".join([f"there is no operator `{name}`", *options.registry.failures]))
    assert operator is not None
    validate(operator)
    _expect(operator.examples and operator.__doc__, f"{operator.identity} needs a docstring and examples")
    for example in operator.examples:
        written = check_source(Source(example), options)
        networks = [written]
        for dtype in ("float64", "bfloat16"):
            networks.append(check_source(Source(example), options._replace(dtype=dtype)))
        for text in _variations(operator, written):
            try:
                networks.append(check_source(Source(text), options))
            except CheckError as error:
                _expect(error.code != "E_OPERATOR", error)
        for network in networks:
            check_network(network, macs=network.graph.dtype == "float32")
            if network.graph.dtype != "bfloat16":
                _check_roles(network)


def _variations(operator: Operator, network: Network) -> Iterator[str]:
    layers = [call for call in calls_in(network.graph.root.body) if isinstance(call, OpCall)]
    calls = [
        call
        for call in layers
        if call.operation.operator.identity == operator.identity and not call.operation.operator.notation
    ]
    _expect(calls, f"this example does not call `{operator.name}`:\n{network.graph.source.text}")
    call = calls[0]
    for name, argument in operator.by_name.items():
        flags = (True, False) if isinstance(argument, Flag) else ()
        for value in (*flags, *argument.words, *argument.sample):
            is_new = name in call.operation.given or value != argument.default
            if is_new and (edits := call.site.set_arguments(call.operation.given, {name: value})):
                yield apply_edits(network.graph.source.text, edits)


def check_network(network: Network, *, macs: bool = True) -> None:
    """Raises AssertionError unless the built module has the printed weights, shapes and multiply-adds."""
    graph = network.graph
    try:
        verify(graph)
        model = network.build()
        declared = graph.weights() | graph.buffers()
        found = {key: tuple(value.shape) for key, value in model.state_dict().items()}
        _expect(found == declared, f"the state dict is {found}, but the declarations say {declared}")
        count = sum(weight.numel() for weight in model.parameters())
        _expect(count == graph.parameter_count, f"it has {count} parameters, not {graph.parameter_count}")
        for start, is_training in ((1, False), (3, True), (6, False)):
            if (sizes := sample_sizes(graph.free, graph.requirements, start)) is not None:
                _check_run(network, model.train(is_training), sizes)
        declared_macs = [traits.macs(layer.operator, layer.args) for _, layer in layers_in(graph.root)]
        if macs and None not in declared_macs and sizes is not None:
            stated = sum(evaluate(each or 0, sizes) for each in declared_macs)
            counted = _counted_macs(network, model, sizes)
            _expect(counted == stated, f"torch counts {counted} multiply-adds at {sizes}, not {stated}")
    except Exception as error:
        raise AssertionError(f"{error}\nin this {graph.dtype} program:\n{graph.source.text}") from error


def _check_roles(network: Network) -> None:
    """Reversing the order of a layer's heads, in all the weights that have them, must change no result."""
    graph = network.graph
    roles = {
        f"{path}.{key}": role
        for path, layer in layers_in(graph.root)
        if not traits.input_roles(layer.operator, layer.args)
        for key, role in (traits.weight_roles(layer.operator, layer.args) or {}).items()
    }
    sizes = sample_sizes(graph.free, graph.requirements, 3)
    if not roles or sizes is None:
        return
    model, inputs = network.build().eval(), example_inputs(network, sizes)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        # Weights that start out equal would hide a wrong role.
        for weight in model.parameters():
            weight.uniform_(-0.5, 0.5)
        torch.manual_seed(0)
        expected, weights = model(*inputs), model.state_dict()
        for key, (axis, role, parts) in roles.items():
            _expect(key in weights, f"`{key}` has a role, but is not in the state dict")
            weight, count = weights[key], evaluate(parts, {})
            _expect(weight.shape[axis] % count == 0, f"axis {axis} of `{key}` is not {count} {role}")
            blocks = weight.movedim(axis, 0).unflatten(0, (count, -1))
            weight.copy_(blocks.flip(0).flatten(0, 1).movedim(0, axis))
        torch.manual_seed(0)
        problem = f"the roles of the weights' axes are not the declared ones in:\n{graph.source.text}"
        torch.testing.assert_close(model(*inputs), expected, rtol=1e-3, atol=1e-4, msg=problem)


def _check_run(network: Network, model: torch.nn.Module, sizes: dict[str, int]) -> None:
    try:
        result = model(*example_inputs(network, sizes))
    except ValueError as error:
        # A refusal of the data, not of a shape: there is no variance in one value.
        if model.training and "more than 1" in str(error):
            return
        raise
    results = list(result.values()) if isinstance(result, dict) else [result]
    for (name, tensor), found in zip(network.graph.outputs.items(), results, strict=True):
        shape, dtype = [evaluate(dim, sizes) for dim in tensor.shape], getattr(torch, tensor.type.dtype)
        problem = f"at {sizes}, `{name}` is {found.dtype}{list(found.shape)}, not {dtype}{shape}"
        _expect(list(found.shape) == shape and found.dtype == dtype, problem)
    if model.training and (differentiable := [found.sum() for found in results if found.requires_grad]):
        torch.autograd.backward(differentiable)


def _counted_macs(network: Network, model: torch.nn.Module, sizes: dict[str, int]) -> int:
    # Fused kernels are counted on the meta device, where layers that look at their data cannot run.
    with suppress(NotImplementedError, RuntimeError):
        hollow = network.build(device="meta").eval()
        with FlopCounterMode(display=False) as counter:
            hollow(*example_inputs(network, sizes, "meta"))
        return int(counter.get_total_flops()) // 2
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*example_inputs(network, sizes))
    return int(counter.get_total_flops()) // 2


def _expect(condition: object, problem: object) -> None:
    if not condition:
        raise AssertionError(problem)
