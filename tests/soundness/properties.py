"""What must hold for every program that passes its check."""

import copy
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

import netdsl
from netdsl.diagnostics.diagnostic import apply_edits
from netdsl.ir.nodes import OpCall
from netdsl.ir.walking import calls_in, walk
from netdsl.operators import INFERRED
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.dims import evaluate
from netdsl.shapes.sampling import sample_sizes
from netdsl.testing import check_network
from tests.soundness.stepping import Stepper

_REFUSALS = r"index out of range in self|(index|Target) \S+ is out of bounds|Class values|between 0 and 1"


def is_refusal_of_the_data(error):
    """Ids that a program computes, as with `argmax`, may be out of range for the layer that reads them."""
    return bool(re.search(_REFUSALS, str(error)))


def keeps_the_promise(source):
    """False if torch refused the data, so that not all of it could be tried."""
    torch.manual_seed(0)
    refuses_other_sizes(source)
    try:
        runs_as_printed(source)
        optimizes_to_the_same_values(source)
    except (AssertionError, IndexError, RuntimeError) as error:
        if not is_refusal_of_the_data(error):
            raise
        assert not _fails_on_constants(source), f"a constant index is out of range in:\n{source}"
        return False
    return True


def _fails_on_constants(source):
    network = netdsl.loads(source)
    graph, model = network.graph, network.build().eval()
    for start in (1, 2, 3, 6):
        stepper = Stepper(model, sample_sizes(graph.free, graph.requirements, start), torch.float32)
        try:
            stepper.block(graph.root, example_inputs(network, stepper.sizes))
        except (IndexError, RuntimeError):
            if stepper.indices_are_constant:
                return True
    return False


def holds_alone_and_reused(source, folder):
    if keeps_the_promise(source) and not is_noisy(source):
        network = netdsl.loads(source)
        graph, model = network.graph, network.build().eval()
        inputs = example_inputs(network, sample_sizes(graph.free, graph.requirements, 3))
        for reused in (_imported(network, model, folder), _as_extern(network, model)):
            if reused is not None:
                close = {"equal_nan": True, "rtol": 0, "atol": 0}
                torch.testing.assert_close(_results(reused.eval(), inputs), _results(model, inputs), **close)


def _declarations(network):
    lines = re.findall(r"^input .*", network.source, re.MULTILINE)
    return [*lines, *(f"output {name}" for name in network.outputs)]


def _imported(network, model, folder):
    """The network as a block of another, which has nothing else."""
    (folder / "inner.net").write_text(network.source)
    lines = ['import "inner.net" as inner', *_declarations(network)]
    lines.append(f'results = inner({", ".join(network.inputs)}, name="inner")')
    is_dict = len(network.outputs) > 1
    lines += [f"{name} = results" + (f'["{name}"]' if is_dict else "") for name in network.outputs]
    (folder / "outer.net").write_text("\n".join(lines))
    outer = netdsl.load(folder / "outer.net")
    assert (outer.outputs, outer.parameter_count) == (network.outputs, network.parameter_count)
    assert sorted(outer.requires) == sorted(network.requires)
    built = outer.build()
    built.load_state_dict({f"inner.{key}": value for key, value in model.state_dict().items()})
    return built


class _AsTuple(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        results = _results(self.model, inputs)
        return tuple(results) if len(results) > 1 else results[0]


def _as_extern(network, model):
    """None if an extern cannot declare its inputs."""
    sizes = {str(size) for spec in network.inputs.values() for size in spec.shape}
    if not sizes.issuperset(network.graph.free):
        return None

    def declared(spec):
        return f"{spec.dtype}[{', '.join(map(str, spec.shape))}]"

    ports = ", ".join(f"{name}: {declared(spec)}" for name, spec in network.inputs.items())
    lines = [f"extern inner({ports}) -> {', '.join(map(declared, network.outputs.values()))}"]
    lines += [*_declarations(network), *(f"assert {each}" for each in network.requires)]
    outer = netdsl.loads(
        "\n".join([*lines, f"{', '.join(network.outputs)} = inner({', '.join(network.inputs)})"])
    )
    assert outer.outputs == network.outputs
    return outer.build(modules={"inner": _AsTuple(model)})


def is_noisy(source):
    return bool(re.search(r"\b(sample_normal|randn?(_like)?)\(", source))


def runs_as_printed(source):
    network = netdsl.loads(source)
    check_network(network, macs=False)
    graph, model = network.graph, network.build().eval()
    sizes = sample_sizes(graph.free, graph.requirements, 2)
    inputs = example_inputs(network, sizes)
    with torch.no_grad():
        stepped = Stepper(model, sizes, torch.float32).block(graph.root, inputs)
        results = model(*inputs)
    results = list(results.values()) if isinstance(results, dict) else [results]
    if not is_noisy(source):
        torch.testing.assert_close(results, stepped, equal_nan=True, rtol=1e-3, atol=1e-3)


def optimizes_to_the_same_values(source):
    network = netdsl.loads(source)
    plain, lean = network.build().eval(), network.build(optimize=True).eval()
    lean.load_state_dict(plain.state_dict())
    inputs = example_inputs(network, sample_sizes(network.graph.free, network.graph.requirements, 3))
    if is_noisy(source):
        return
    for model in (lean, netdsl.freeze(plain, engine="torch")):
        _assert_same(_results, model, plain, inputs)
    _assert_same(_gradients, lean, plain, inputs)


def _assert_same(measure, model, plain, inputs):
    """Some programs magnify rounding. They may differ as much as a change in the last bits makes them."""
    found, expected = measure(model, inputs), measure(plain, inputs)
    close = {"equal_nan": True, "rtol": 1e-2}
    try:
        torch.testing.assert_close(found, expected, atol=1e-3, **close)
    except AssertionError:
        nearby = [measure(*_nudged(plain, inputs)) for _ in range(4)]
        for own, wanted, *others in zip(found, expected, *nearby, strict=True):
            changes = [] if wanted is None else [(x.double() - wanted.double()).abs() for x in others]
            noise = max([change.nan_to_num(0, 0).max().item() for change in changes], default=0)
            torch.testing.assert_close(own, wanted, atol=1e-3 + 4 * noise, **close)


def _nudged(model, inputs):
    model, inputs = copy.deepcopy(model), [x.clone() for x in inputs]
    with torch.no_grad():
        for x in (*model.parameters(), *inputs):
            if x.is_floating_point():
                x.mul_(1 + 3e-7 * torch.randn_like(x))
    return model, inputs


def _results(model, inputs):
    return tree_leaves(model(*inputs))


def _gradients(model, inputs):
    model.zero_grad()
    if losses := [out.mean() for out in tree_leaves(model(*inputs)) if out.requires_grad]:
        sum(losses).backward()
    return [weight.grad for weight in model.parameters()]


def refuses_other_sizes(source):
    network = netdsl.loads(source)
    graph, model = network.graph, network.build(device="meta")
    valid = sample_sizes(graph.free, graph.requirements)
    for name in graph.free:
        for size in (*range(1, 10), 17, 100):
            sizes = valid | {name: size}
            exists = all(
                evaluate(dim, sizes) >= 0 for tensor in graph.inputs.values() for dim in tensor.shape
            )
            if exists and not all(requirement.holds(sizes) for requirement in graph.requirements):
                with pytest.raises(ValueError, match="requires"):
                    model(*example_inputs(network, sizes, "meta"))


def survives_erased_widths(source, random):
    network = netdsl.loads(source)
    if _is_special(source, network):
        return
    edits = {}
    for step in calls_in(network.graph.root.body):
        for name in step.operation.given if isinstance(step, OpCall) else ():
            if step.operation.operator.by_name[name].default is INFERRED and random.random() < 0.6:
                edits.setdefault(step.span, step.site.set_arguments(step.operation.given, {name: None}))
    shapes = {name: spec.shape for name, spec in network.outputs.items()}
    try:
        erased = netdsl.loads(
            apply_edits(source, [e for group in edits.values() for e in group]), output_shape=shapes
        )
    except netdsl.CheckError as error:
        assert {found.code for found in error.diagnostics if found.severity == "error"} == {"E_AMBIGUOUS"}, (
            error
        )
        return
    assert str(erased) == str(network)


def _is_special(source, network):
    """Defaults, stretching from 1 and slices that stop early take stated widths; inference avoids them."""
    steps = walk(network.graph.root)
    pairs = [
        [t.shape for t in step.inputs] for step in steps if isinstance(step, OpCall) and len(step.inputs) > 1
    ]
    stretches = any(1 in shape and len(set(shapes)) > 1 for shapes in pairs for shape in shapes)
    return stretches or re.search(r"depthwise|adaptive_avg_pool|:[24]|-3:", source)
