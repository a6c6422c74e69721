"""What must hold for every program that passes its check."""

import copy
import re
from contextlib import contextmanager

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


@contextmanager
def unless_the_data_is_refused():
    """Ids that a program computes, as with `argmax`, may be out of range for the layer that reads them."""
    try:
        yield
    except (AssertionError, IndexError, RuntimeError) as error:
        if not re.search(
            r"index out of range in self|(index|Target) \S+ is out of bounds|Class values|between 0 and 1",
            str(error),
        ):
            raise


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
