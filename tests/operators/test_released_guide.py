"""Plugins written to the guides of version 0.1.0. Their text must never be edited to make a test pass."""

import pytest
import torch

import netdsl
from netdsl.testing import check_operator
from tests.operators.guide import write

ADAPTER = r'''
from netdsl.operators import Operator, Size, linear_weights, new, product
from torch import nn


class Bottleneck(nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.down, self.up = nn.Linear(width, rank), nn.Linear(rank, width)

    def forward(self, x):
        return x + self.up(self.down(x).relu())


class Adapter(Operator):
    """A residual bottleneck: `out = x + up(relu(down(x)))`."""

    identity = "adapter@1"
    ports = "x[B, ..., D] -> out[B, ..., D]"
    arguments = (Size("rank", 8, "Width of the bottleneck."),)
    examples = ("input: [B, T, 24]\nadapter(5)",)

    def weights(self, a):
        return linear_weights("down", a.D, a.rank, True) | linear_weights("up", a.rank, a.D, True)

    def macs(self, a):
        return 2 * product(a.x.shape) * a.rank

    def torch(self, a):
        return new(Bottleneck, a.D, a.rank)
'''

HALVE = r'''
from netdsl.operators import Operator, subscript


class Halve(Operator):
    """Keeps every second position."""

    identity = "halve@1"
    ports = "x[B, T, D] -> out[B, S, D]"
    examples = ("input: [B, T, 5]\nhalve()",)

    def solve(self, a, rules):
        a.S = rules.quotient(a.T, 2, "the length {0} is not even")

    def torch(self, a):
        return subscript(a.x, slice(None), slice(None, None, 2))
'''

# Every other attribute and method in the tables of the two guides.
EVERYTHING = """
from netdsl.operators import *
from netdsl.operators.stepping import CACHE, uncalled, with_cache
from torch import nn
import torch


class Total(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2, width))
        self.register_buffer("start", torch.zeros(width))

    def forward(self, x):
        return (x * self.weight[0]).cumsum(1) + self.start


class LeanTotal(Total):
    pass


class CachedTotal(Total):
    def forward(self, x, cache=None):
        return resume(super().forward, x, cache)


def resume(layer, x, cache):
    if cache is None:
        return layer(x)
    state = cache.state()
    state["totals"] = layer(x) + (state["totals"][:, -1:] if state else 0)
    return state["totals"]


class Running(Operator):
    "A running total."

    identity = "running@1"
    ports = "x[B, T, D] -> out[B, T, D]"
    arguments = (
        Size("width", INFERRED, "", dim="D", alias="size"),
        KEYWORD_ONLY,
        Flag("ahead", False, ""),
        Choice("style", "call", "", among=("call", "subclass")),
        Float(name="unused", default=1.0, help="", above=0, needs=("ahead=True", lambda a: a.ahead)),
    )
    examples = ("input: [B, T, 5]\\nrunning()",)
    works_on, features, ignores_sizes, reads_values, keeps = "last", -1, True, True, "result"
    optimized = {Total: LeanTotal}

    def weights(self, a):
        return {"weight": (2, a.D)}

    def buffers(self, a):
        return {"start": (a.D,)}

    def active_parameters(self, a):
        return a.D

    def memory(self, a):
        return Memory("nothing", saved=1000)

    def state_shapes(self, a):
        return {"totals": (a.B, a.D)}

    def torch(self, a):
        return new(Total, a.D)

    def causal(self, a, time):
        return Advice("remove `ahead`", {"ahead": None}) if a.ahead else True

    def cached(self, a, time):
        if a.style == "subclass":
            return with_cache(CachedTotal, self.torch(a))
        return call(resume, uncalled(self.torch(a)), a.x, CACHE)


class First(Operator):
    "The first features."

    identity = "first@1"
    ports = "x[B, T, D] -> out[*]"
    arguments = (Int("count", 1, "", sample=(2,)),)
    examples = ("input: [B, T, 5]\\nfirst()", "input: [B, 5]\\nfirst()")
    mixes, returns_view = (-1,), True

    def pattern(self, a):
        return self.ports if a.x.rank == 3 else "x[B, ..., D] -> out[*]"

    def solve(self, a, rules):
        rules.at_least(a.D, a.count, "{0} is less than {1}", argument="count")
        a.out, a.out_dtype, a.features = (*a.x.shape[:-1], a.count), a.x.dtype, -1
        a.cut = slice(None, a.count)

    def torch(self, a):
        return subscript(a.x, ..., a.cut)

    def advise(self, a, axis, found, wanted):
        return Advice(f"take {wanted}", {"count": wanted})
"""
PLUGINS = {"adapter.py": ADAPTER, "halve.py": HALVE, "everything.py": EVERYTHING}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, PLUGINS))


def loads(text):
    return netdsl.loads(text, plugins=list(PLUGINS))


@pytest.mark.parametrize("name", ["adapter", "halve", "running", "first"])
def test_they_conform(name):
    check_operator(name, plugins=list(PLUGINS))


def test_they_infer_and_require():
    assert loads("input: [B, T, 16]\noutput: [B, T, 64]\nlinear()\nadapter(4)").parameter_count == 1668
    assert loads("input: [B, T, 5]\nhalve()").requires == ["T % 2 == 0"]
    with pytest.raises(netdsl.CheckError, match="take 3"):
        loads("input: [B, T, 5]\noutput: [B, T, 3]\nfirst(2)")


def test_their_costs_are_counted():
    running = netdsl.profile(loads("input: [2, 3, 5]\nrunning()")).total
    assert (running.parameters, running.active_parameters) == (10, 5)
    assert (running.kv_cache_bytes, running.saved_activation_bytes) == (4 * 2 * 5, 4 * 1000)
    adapter = netdsl.profile(loads("input: [2, 3, 5]\nlinear(7, bias=False)\nadapter(4)")).blocks[1].costs
    assert (adapter.macs, adapter.saved_activation_bytes) == (2 * 6 * 7 * 4, 4 * 6 * 7)


@pytest.mark.parametrize("style", ["call", "subclass"])
def test_they_generate(style):
    network = loads(f'input: [B, T, 5]\nrunning(style="{style}")\nfirst(2)')
    model, x = network.build(generate=True), torch.randn(2, 4, 5)
    cache = model.new_cache()
    steps = torch.cat([model.step(x[:, :3], cache), model.step(x[:, 3:], cache)], dim=1)
    torch.testing.assert_close(steps, (x * model.state_dict()["n0.weight"][0]).cumsum(1)[..., :2])
    assert "LeanTotal" in network.to_python(optimize=True)


@pytest.mark.parametrize(
    ("layer", "reason"), [("running(ahead=True)", "remove `ahead`"), ("adapter()", "not declared")]
)
def test_they_are_causal_only_if_they_say_so(layer, reason):
    with pytest.raises(netdsl.CheckError, match=reason):
        loads(f"input: [B, T, 5]\n{layer}").to_python(generate=True)
