"""A second front end: networks made by calling the builder, with no program text."""

import pytest
import torch
from torch import nn

import netdsl
from netdsl.builder.builder import with_builder
from netdsl.builder.requests import Request
from netdsl.diagnostics.site import Site
from netdsl.diagnostics.source import Source, Span
from netdsl.evaluator.composites import CompositeBlocks
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome
from netdsl.ir.verifier import verify
from netdsl.operators.registry import Registry
from netdsl.shapes.dims import symbol

OPTIONS = Options(Registry())
PYTHON = Source("x = self.first(x)\nx = self.second(x)\n", "mine.py")
LINES = Span(PYTHON, 0, 17), Span(PYTHON, 18, 36)


def network(front_end, shape):
    """`front_end` is given the builder, the input, and a function that adds a layer."""

    def run(builder):
        def layer(site, operator, *positional, options=None, instance=None, **keywords):
            request = Request(site, list(positional), keywords)
            return builder.call_operator(OPTIONS.registry.find(operator), request, options or {}, instance)[0]

        x = builder.add_input("x", (symbol("B"), *shape), None, LINES[0])
        builder.add_output("out", front_end(builder, x, layer))
        graph = builder.finish(PYTHON, ["B"], CompositeBlocks(OPTIONS))
        return Outcome(graph, builder.state.reporter.diagnostics, {}, 0)

    made = netdsl.Network(with_builder(run), OPTIONS)
    verify(made.graph)
    return made


def test_blocks_loops_and_inferred_widths():
    call, up, down, add = (Site(LINES[0]) for _ in range(4))

    def front_end(builder, x, layer):
        def residual(values):
            hidden = layer(up, "linear", values["x"], values["width"], options={"name": "up"})
            return layer(add, "add", values["x"], layer(down, "linear", hidden, options={"name": "down"}))

        with builder.loop(LINES[0]) as begin_iteration:
            for number in range(3):
                begin_iteration(number, None)
                x = builder.call_block(
                    "residual", Request(call, [], {"x": x, "width": 7}), residual, {"name": "h"}
                )
        return x

    made = network(front_end, (5,))
    assert "h.0-2" in str(made)
    model, x = made.build(), torch.randn(2, 5)
    wanted = x
    for block in model.h:
        assert (block.up.weight.shape, block.down.weight.shape) == ((7, 5), (5, 7))
        wanted = wanted + nn.Sequential(block.up, block.down)(wanted)
    torch.testing.assert_close(model(x), wanted)


def test_sharing_ties_and_composites():
    def front_end(builder, x, layer):
        twice = builder.share(Request(Site(LINES[0]), [], {"name": "twice"}))
        for _ in range(2):
            x = layer(Site(LINES[0]), "linear", x, 8, instance=twice)
        x = layer(Site(LINES[1]), "transformer_block", x, 2, options={"name": "block"})
        return layer(Site(LINES[1]), "linear", x, options={"name": "head", "tie": "twice"})

    written = netdsl.loads("""
        input: [B, 3, 8]
        twice = shared(linear, 8)
        transformer_block(twice(twice()), 2, name="block")
        linear(tie="twice", name="head")
    """)
    made = network(front_end, (3, 8))
    assert (str(made), made.graph.weights()) == (str(written), written.graph.weights())
    model = made.build()
    assert model.head.weight is model.twice.weight


def test_an_error_points_at_the_front_ends_own_line():
    def front_end(builder, x, layer):
        return layer(Site(LINES[1]), "linear", layer(Site(LINES[0]), "linear", x, 6), 2, in_features=4)

    with pytest.raises(netdsl.CheckError) as caught:
        network(front_end, (5,))
    (error,) = caught.value.diagnostics
    assert (error.file, error.line, error.related[0].span.line) == ("mine.py", 2, 1)
    assert "in_features=6" in error.fixes[0].text
    assert not any(fix.edits for fix in error.fixes)
