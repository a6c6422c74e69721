"""`netdsl.compile`, with a back end that counts the graphs that it is given."""

import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import netdsl

LLAMA = Path(__file__).parents[2] / "examples/llama.net"
SMALL = {"vocab": 64, "width": 32, "hidden": 88, "layers": 6, "heads": 4, "kv_heads": 2}


@pytest.fixture
def backend():
    return new_backend()


def new_backend():
    torch.compiler.reset()

    def backend(graph, inputs):
        backend.graphs += 1
        return graph.forward

    backend.graphs = 0
    return backend


def test_a_repeated_block_is_compiled_once_for_all_sizes(backend):
    plain = netdsl.load(LLAMA, params=SMALL).build()
    model = netdsl.compile(copy.deepcopy(plain), backend=backend, fullgraph=True)
    for shape in [(1, 4), (4, 4), (2, 5), (3, 1), (3, 32)]:
        ids = torch.randint(64, shape)
        for each in (model, plain):
            each.zero_grad()
            each(ids).square().mean().backward()
        torch.testing.assert_close(
            *([weight.grad for weight in each.parameters()] for each in (model, plain))
        )
    assert backend.graphs == 1
    assert list(model.state_dict()) == list(plain.state_dict())


def a_bad_input_does_not_change_how_it_compiles():
    backend = new_backend()
    model = netdsl.compile(netdsl.loads("input: [B, 2]\nlinear(4)").build(), backend=backend)
    with pytest.raises(ValueError, match="shape"):
        model(torch.randn(3, 5))
    for batch in (3, 1, 4):
        assert model(torch.randn(batch, 2)).shape == (batch, 4)
    assert backend.graphs == 1


def a_block_that_needs_its_sizes_is_compiled_with_them():
    backend = new_backend()
    plain = netdsl.loads("input: [B, 4]\nfor _ in range(2):\n    feed_forward(8)").build()
    plain.n0[0].activation = lambda hidden: hidden * 2 if hidden.shape[0] > 3 else hidden
    model = netdsl.compile(copy.deepcopy(plain), backend=backend)
    for batch in (2, 5, 1):
        x = torch.randn(batch, 4)
        torch.testing.assert_close(model(x), plain(x))
        assert not vars(x)
    assert backend.graphs


def a_back_end_that_fails_on_dynamic_sizes_gets_fixed_ones():
    backend = new_backend()

    def fixed_only(graph, inputs):
        if any(isinstance(given, torch.SymInt) for given in inputs):
            raise TypeError("cannot determine truth value of Relational")
        return backend(graph, inputs)

    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    plain, x = netdsl.loads("input: [B, 2]\nlinear(4)").build(), torch.randn(3, 2)
    torch.testing.assert_close(netdsl.compile(copy.deepcopy(plain), backend=fixed_only)(x), plain(x))
    assert backend.graphs == 1
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler"):
        netdsl.compile(plain, backend=broken)(x)


def test_failed_compilations():
    """In a process of their own, as after one Python frees arguments later, which the memory tests see."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for check in (
            a_bad_input_does_not_change_how_it_compiles,
            a_block_that_needs_its_sizes_is_compiled_with_them,
            a_back_end_that_fails_on_dynamic_sizes_gets_fixed_ones,
        ):
            assert pool.submit(check).exception() is None


def test_inductor_gives_the_same_gradients_at_every_size():
    plain = netdsl.loads("input: [B, T, 8]\nfor _ in range(3):\n    swiglu(12)").build()
    model = netdsl.compile(copy.deepcopy(plain))
    for shape in [(2, 3, 8), (1, 1, 8), (5, 9, 8)]:
        x = torch.randn(shape, requires_grad=True)
        torch.testing.assert_close(
            *(torch.autograd.grad(each(x).square().sum(), x) for each in (model, plain))
        )


def test_each_of_many_distinct_blocks_is_compiled(backend):
    source = "input: [B, 2]\ndef mlp(x, n):\n    tanh(linear(n))\nfor n in range(3, 15):\n    mlp(n)\n"
    plain, x = netdsl.loads(source).build(), torch.randn(3, 2)
    torch.testing.assert_close(netdsl.compile(copy.deepcopy(plain), backend=backend)(x), plain(x))
    assert backend.graphs == 12


def test_a_network_without_repeats_is_compiled_whole(backend):
    plain, x = netdsl.loads("input: [B, 2]\nlinear(4)\nrelu()\nlinear(2)").build(), torch.randn(3, 2)
    torch.testing.assert_close(netdsl.compile(copy.deepcopy(plain), backend=backend)(x), plain(x))
    assert backend.graphs == 1


def test_a_compiled_model_still_generates_freezes_and_copies(backend):
    plain = netdsl.load(LLAMA, params=SMALL).build(generate=True).eval()
    model, ids = netdsl.compile(copy.deepcopy(plain), backend=backend), torch.randint(64, (2, 3))
    assert torch.equal(model.generate(ids, 4), plain.generate(ids, 4))
    torch.testing.assert_close(netdsl.freeze(model, engine="torch")(ids), plain(ids))
    assert backend.graphs == 0


@pytest.mark.parametrize("body", ["feed_forward(8)", "linear(2)", "tanh(linear(2))[:, :]"])
def test_a_second_derivative_is_right_or_refused(body):
    plain, x = netdsl.loads(f"input: [B, 2]\n{body}").build(), torch.randn(3, 2)

    def hessian(model):
        return torch.autograd.functional.hessian(lambda x: model(x).square().sum(), x)

    torch.testing.assert_close(hessian(netdsl.compile(copy.deepcopy(plain), backend="eager")), hessian(plain))
    with pytest.raises(RuntimeError, match="no second derivative"):
        hessian(netdsl.compile(plain, backend="aot_eager"))


def test_a_foreign_module_is_refused():
    with pytest.raises(TypeError, match="not a model that netdsl built"):
        netdsl.compile(torch.nn.Linear(2, 2))


def test_a_block_without_shortcuts_is_not_compiled_for_each_token(backend):
    block = "def total(x):\n    return cumsum(linear(x, 4), 1)"
    source = f"input ids: int64[B, T]\n{block}\nembedding(9, 4)\ntotal()\nlinear(9)"
    plain, ids = netdsl.loads(source).build(generate=True).eval(), torch.randint(9, (2, 3))
    model = netdsl.compile(copy.deepcopy(plain), backend=backend)
    assert torch.equal(model.generate(ids, 4), plain.generate(ids, 4)) and backend.graphs == 0
