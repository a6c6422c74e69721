"""What `name=`, `shared` and `trainable=False` promise about the layers of a built module."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import netdsl
from netdsl.diagnostics.diagnostic import apply_edits
from netdsl.ir.nodes import OpCall
from netdsl.ir.walking import calls_in
from netdsl.operators.registry import Registry
from netdsl.runtime.inputs import example_inputs
from netdsl.shapes.sampling import sample_sizes
from tests.support import build, codes

OPERATORS = [
    operator
    for operator in Registry().operators()
    # `weight` and `buffer` are tensors under their names, not modules.
    if operator.is_built_in and not operator.notation and not operator.is_tensor
]


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_every_named_layer_is_called_and_computes_the_same(operator):
    source = operator.examples[-1]
    network = netdsl.loads(source)
    calls = calls_in(network.graph.root.body)
    call = next(call for call in calls if isinstance(call, OpCall) and call.operation.operator is operator)
    plain = network.build().eval()
    named = netdsl.loads(apply_edits(source, call.site.set_arguments({}, {"name": "probe"}))).build().eval()
    state = {
        key.replace(f"{call.path}.", "probe.", key.startswith(f"{call.path}.")): value
        for key, value in plain.state_dict().items()
    }
    named.load_state_dict(state)
    seen = []
    named.probe.register_forward_hook(lambda layer, inputs, out: seen.append(out))
    inputs = example_inputs(network, sample_sizes(network.graph.free, network.graph.requirements))
    results = []
    for model in (named, plain):
        torch.manual_seed(0)
        results.append(model(*inputs))
    assert_close(*results, equal_nan=True)
    assert len(seen) == 1


def test_a_named_function_sees_its_input_and_can_be_replaced():
    model = build(
        "input: [B, T, 4]\ndef f(x, slope):\n    leaky_relu(slope, name='act')\n"
        "    reshape(2 * T, 2, name='fold')\n"
        "    reshape(T, 4)\nfor slope in (0.1, 0.2):\n    f(slope, name='h')\ntanh()"
    )
    x, seen = torch.randn(2, 3, 4).double(), []
    model.h[0].act.register_forward_pre_hook(lambda layer, inputs: seen.extend(inputs))
    assert_close(model(x), F.leaky_relu(x, 0.02).tanh())
    assert seen[0] is x
    model.h[1].act = nn.Sigmoid()
    assert_close(model(x), F.leaky_relu(x, 0.1).sigmoid().tanh())
    assert [name for name, _ in model.named_children()] == ["h"]


def test_a_shared_function_can_be_passed_to_a_block():
    source = "input: [B, 4, 4]\ndef twice(x, g):\n    g(g(x, 1), 2)\nf = shared(softmax)\ntwice(f) + f(x, 2)"
    x = torch.randn(2, 4, 4).double()
    assert_close(build(source)(x), x.softmax(1).softmax(2) + x.softmax(2))


MASKED = "input x: [B, T, 4]\ninput y: [B, 3, 4]\ninput m: bool[B, T]\noutput a\noutput b\n"
TOWER = """
def inner(x, keep):
    reshape(attention(x, 2, mask=keep), x.shape[1] * 2, 2)
def tower(x, mask=None):
    h = reshape(inner(linear(4), mask), x.shape[1], 4)
    transformer_block(h, 2, mask=mask)
"""
SIZES = "input x: [B, 3, 8, 8]\ninput y: [B, 3, 7, 7]\noutput a\noutput b\n"
RANKS = "input x: [B, 3, 5]\ninput y: [B, 3, 4, 3]\noutput a\noutput b\n"


@pytest.mark.parametrize(
    ("head", "layer", "first"),
    [
        (MASKED, "attention, 2", "x, mask=m"),
        (MASKED, "attention, 2, causal=True, rope=True", "x, mask=m"),
        (MASKED, "latent_attention, 2, 3, qk_nope_head_dim=2, qk_rope_head_dim=2", "x, mask=m"),
        (MASKED + "def own(x, m=None):\n    cross_attention(x, x, 2, mask=m)\n", "own", "x, m"),
        (MASKED + "def own(x, m=None):\n    scaled_dot_product(x, x, x, mask=m)\n", "own", "x, m"),
        (MASKED, "transformer_block, 2", "x, mask=m"),
        (MASKED + TOWER, "tower", "x, m"),
        (SIZES, 'conv, 4, 3, stride=2, padding="same"', "x"),
        (SIZES, 'max_pool, 3, stride=2, padding="same"', "x"),
        (SIZES, 'avg_pool, 3, stride=2, padding="same"', "x"),
        (SIZES + 'def down(x):\n    relu(conv(4, 3, stride=2, padding="same"))\n', "down", "x"),
        (
            MASKED + "def own(x, m=None):\n    attention(x + constant(x.shape[1], 4), 2, mask=m)\n",
            "own",
            "x, m",
        ),
        (RANKS, "batch_norm", "x"),
        (RANKS, "instance_norm, affine=True", "x"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_calls_of_a_shared_layer_may_differ_in_their_inputs(head, layer, first, order):
    calls = "\n".join([f"a = f({first})", "b = f(y)"][::order])
    source = f"{head}f = shared({layer})\n{calls}"
    model = build(source)
    apart = build(f"{head}f = shared({layer})\ng = shared({layer})\n{calls.replace('f(y)', 'g(y)')}")
    apart.f.load_state_dict(model.f.state_dict())
    apart.g.load_state_dict(model.f.state_dict())
    inputs = list(example_inputs(netdsl.loads(source, dtype="float64"), {"B": 2, "T": 5}))
    if head.startswith(MASKED):
        inputs[2] = torch.arange(5).expand(2, 5) < 3
    seen = []
    model.f.register_forward_hook(lambda *_: seen.append(1))
    assert_close(model(*inputs), apart(*inputs))
    assert len(seen) == 2


def test_a_shared_composite_takes_its_inputs_in_any_order():
    head = "input x: [B, 3, 4]\ninput m: bool[B, 3]\ninput s: [B, 3, 3]\nf = shared(transformer_block, 2)\n"
    model = build(head + "f(x, mask=m, score_bias=s) - f(x, score_bias=s, mask=m)")
    keep = torch.tensor([[True, True, False]])
    assert not model(torch.randn(1, 3, 4).double(), keep, torch.randn(1, 3, 3).double()).any()


def test_a_shared_block_generates_with_and_without_its_mask():
    source = """
        input ids: int64[B, T]
        input keep: bool[B, T]
        embedding(9, 8)
        f = shared(transformer_block, 2, causal=True)
        f(mask=keep)
        f()
        linear(9)
    """
    model, keep = netdsl.loads(source).build(generate=True).eval(), torch.ones(2, 6, dtype=torch.bool)
    ids = model.generate(torch.randint(9, (2, 4)), 3, keep=keep[:, :4])
    assert torch.equal(model(ids[:, :-1], keep)[:, 3:].argmax(-1), ids[:, 4:])


def test_a_shared_block_cannot_run_other_layers_for_an_optional_input():
    block = "def tower(x, mask=None):\n    linear(x if mask is None else x * cast(mask[..., None]), 4)\n"
    assert codes(f"{MASKED}{block}f = shared(tower)\na = f(x, m)\nb = f(y)") == ["E_CONSTRAINT"]


@pytest.mark.parametrize(
    "body",
    [
        "batch_norm(trainable=False)",
        "batch_norm(affine=False, trainable=False)",
        "conv(3, 1, spectral_norm=True, trainable=False)",
        "resblock(3, trainable=False)",
        "def f(x):\n    batch_norm(conv(3, 1))\nfor _ in range(2):\n    f(trainable=False)",
        "def f(x):\n    batch_norm(name='bn')\nf(trainable={'bn.*': False})",
        "f = shared(batch_norm, trainable=False)\nf(f())",
    ],
)
@pytest.mark.parametrize("optimize", [False, True])
def test_a_frozen_layer_keeps_and_uses_its_running_state(body, optimize, tmp_path):
    built = netdsl.loads(f"input: [B, 3, 4, 4]\n{body}").build(optimize=optimize)
    for buffer in built.buffers():
        if buffer.is_floating_point():
            buffer.uniform_(0.5, 1)
    x, before = torch.randn(8, 3, 4, 4) + 5, copy.deepcopy(built.state_dict())
    netdsl.save(built, tmp_path / "m.safetensors")
    copies = (
        copy.deepcopy(built),
        pickle.loads(pickle.dumps(built)),
        netdsl.restore(tmp_path / "m.safetensors"),
    )
    for model in (built, *copies):
        for module in model.modules():
            assert module.train() is module
        trained = model(x)
        assert_close(model.state_dict(), before)
        assert_close(trained, model.eval()(x))


def test_only_the_frozen_layers_stay_in_eval_mode():
    source = """
        input: [B, 3]
        def f(x):
            batch_norm(name="kept")
            batch_norm(name="own", trainable=True)
            dropout(0.5, name="drop")
        for i in range(3):
            f(name="h", trainable=i > 1)
        batch_norm(name="gains", trainable={"weight": False, "bias": False})
    """
    model = netdsl.loads(source).build().train()
    assert [name for name, layer in model.named_modules() if not layer.training] == ["h.0.kept", "h.1.kept"]
    del model.h[0].kept.train
    assert model.train().h[0].kept.training
