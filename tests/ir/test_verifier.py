"""The IR cannot change, and the verifier notices each broken rule."""

from pathlib import Path

import pytest

import netdsl
from netdsl.ir.nodes import TensorType, Value
from netdsl.ir.verifier import InvalidGraph, verify
from netdsl.ir.walking import walk
from netdsl.operators.registry import Registry
from netdsl.shapes.dims import symbol

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.net"))
SOURCE = """
input x: [B, 4]
twice = shared(linear, 4)
def block(x):
    return relu(twice(x))
linear(4, name="a")
block(twice())
linear(4, tie="a")
"""


def test_every_example_verifies():
    graphs = [netdsl.load(path).graph for path in EXAMPLES]
    graphs += [netdsl.loads(text).graph for operator in Registry().operators() for text in operator.examples]
    assert [verify(graph) for graph in graphs] == [None] * len(graphs)


def test_nodes_cannot_be_changed():
    graph = netdsl.loads(SOURCE).graph
    call = next(walk(graph.root))
    for node, field in (graph, "dtype"), (graph.root, "body"), (call, "name"), (call.outputs[0], "type"):
        with pytest.raises(AttributeError):
            setattr(node, field, None)
    with pytest.raises(AttributeError):
        call.scratch = 1


def with_call(graph, at, **changes):
    root, old = graph.root, graph.root.body[at]
    new = old._replace(**changes)
    body, members = (tuple(new if c is old else c for c in calls) for calls in (root.body, root.members))
    return graph._replace(root=root._replace(body=body, members=members))


def stray(shape):
    return (Value(TensorType(shape, "float32", 1), None),)


BREAKS = {
    "not defined there": lambda g: with_call(g, 0, inputs=g.root.body[1].outputs),
    "other types than it gives": lambda g: with_call(g, 0, outputs=stray((symbol("B"), 5))),
    "a second time": lambda g: with_call(g, 1, outputs=g.root.body[0].outputs),
    "neither fixed nor free": lambda g: g._replace(free=()),
    "first call": lambda g: with_call(g, 1, is_reuse=True),
    "next layer of its name": lambda g: with_call(g, 0, run=1),
    "owner's path": lambda g: with_call(g, 0, path="b"),
    "other members": lambda g: g._replace(root=g.root._replace(members=g.root.members[1:])),
    "not the root's results": lambda g: g._replace(outputs={"out": g.root.parameters[0]}),
    "is no weight": lambda g: g._replace(frozen=("a.gain",)),
    "another shape": lambda g: g._replace(ties={"a.bias": "a.weight"}),
    "parameters, not": lambda g: g._replace(parameter_count=1),
}


@pytest.mark.parametrize("problem", BREAKS)
def test_a_broken_rule_is_named(problem):
    with pytest.raises(InvalidGraph, match=problem):
        verify(BREAKS[problem](netdsl.loads(SOURCE).graph))
