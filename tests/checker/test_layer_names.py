"""Any state-dict key as a name, and weights that never run."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn

import netdsl
from netdsl.builder.layer_names import name_problem
from netdsl.ir.verifier import verify
from netdsl.printer.program import print_net
from tests.support import assert_same, build, codes, diagnostics

ODD = """
input: [B, 4]
def pair(x):
    linear(4, name="0", init={"bias": 1})
    return linear(4, name="1", tie="0")
linear(4, name="0", trainable=False)
pair(name="stem.a-b")
for i in range(3):
    linear(4, name=f"layers.{i}.attn")
    relu(name=f"layers.{i}.act")
for i in range(1, 8, 2):
    linear(4, name="fc" + str(i))
for i in range(3):
    linear(4, name=f"_blocks.{i}")
for key in ("q", "keys"):
    linear(4, name=f"{key}")
for key in ("q2", "k2"):
    linear(4, name=key)
for f in [shared(linear, 4, name=f"tied.{i}x") for i in (5, 2)] * 2:
    f()
"""
ORDER = ["0", "stem.a-b.0", "stem.a-b.1", *(f"layers.{i}.{n}" for i in range(3) for n in ("attn", "act"))]
ORDER += ["fc1", "fc3", "fc5", "fc7", "_blocks.0", "_blocks.1", "_blocks.2", "q", "keys", "q2.0", "k2.0"]
ORDER += ["tied.5x", "tied.2x"] * 2


def test_the_keys_are_the_names_and_the_layers_run_in_order():
    model, x = build(ODD), torch.randn(3, 4, dtype=torch.float64)
    state = model.state_dict()
    assert set(state) == {
        f"{name}.{key}" for name in ORDER if "act" not in name for key in ("weight", "bias")
    }

    def by_hand(x):
        for name in ORDER:
            x = x.relu() if "act" in name else x @ state[f"{name}.weight"].T + state[f"{name}.bias"]
        return x

    assert_same(model, by_hand, x)
    assert model.get_parameter("stem.a-b.1.weight") is model.get_parameter("stem.a-b.0.weight")
    assert not model.get_parameter("0.bias").requires_grad
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(other(x), by_hand(x))
    torch.testing.assert_close(netdsl.freeze(model)(x), by_hand(x))
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), by_hand(x))


def test_numbered_names_fold_roll_and_print(tmp_path):
    network = netdsl.loads(ODD)
    verify(network.graph)
    assert "layers.0-2.attn" in network.table()
    code = network.to_python()
    assert (code.count("self.layers[i].attn("), code.count("in self._blocks:"), code.count('f"fc{')) == (
        1,
        1,
        2,
    )
    assert netdsl.loads(print_net(network.graph)).graph.weights() == network.graph.weights()
    model, x = network.build(), torch.randn(2, 4)
    netdsl.save(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(netdsl.restore(tmp_path / "model.safetensors")(x), model(x))


def test_a_list_may_have_other_members():
    source = 'input: [B, 4]\nfor _ in range(2):\n    linear(4, name="h")\n'
    source += 'linear(4, name="h.2")\nlinear(4, name="h.class")'
    model, x = build(source), torch.randn(3, 4, dtype=torch.float64)
    assert_same(model, nn.Sequential(*model.h), x)
    torch.testing.assert_close(netdsl.freeze(model)(x), model(x))


@pytest.mark.parametrize(
    "names",
    [('"a"', '"a.b"'), ('"a.b.c"', '"a.b"'), ('"a.0"', 'f"a.{0}"'), ('"a"', 'f"a"'), ('"a.b"', '"a.b"')],
)
def test_a_clash_is_located(names):
    (found,) = diagnostics("input: [B, 4]\n" + "\n".join(f"linear(4, name={name})" for name in names))
    assert (found.code, found.span.line, found.related[0].span.line) == ("E_NAME", 3, 2)


def test_names_also_clash_between_variants():
    inputs = "input x: [B, 4]\ninput y: [B, 4] = None\n"
    assert codes(inputs + 'linear(4, name="a") if y is None else linear(y, 4, name="a.b")') == ["E_NAME"]


def test_an_f_string_gains_no_run_count():
    assert codes('input: [B, 4]\nfor i in range(2):\n    linear(4, name=f"a{1}")') == ["E_NAME"]


@pytest.mark.parametrize(
    "name", ["", ".a", "a..b", "a.", "a.train", 'a"b', "a\\", "a\n", "a*", "{a}", "\ufb01", "\ud800"]
)
def test_names_that_torch_cannot_hold_are_refused(name):
    assert codes(f"input: [B, 4]\nlinear(4, name={name!a})") == ["E_NAME"]


def test_every_private_attribute_of_a_model_is_refused():
    model = netdsl.loads('input: int64[B, T]\nembedding(5, 4, init={"weight": 0})\nlinear(tie="n0")').build(
        generate=True
    )
    private = [name for name in dir(model) if name.startswith("_")]
    assert [name for name in private if not name_problem(name)] == []


IDLE = """
input ids: int64[B, T]
input extra: [B, 2]
def layer(x):
    unused(attention(2, causal=True, name="spare"))
    attention(2, causal=True, name="attn")
embedding(10, 4)
for _ in range(2):
    layer(name="h")
unused(linear(tanh(pool_tokens()), 7, name="fc"), extra)
linear(10, name="head")
"""


def test_unused_layers_have_weights_and_never_run():
    network = netdsl.loads(IDLE)
    model, ids, ran = network.build(), torch.randint(10, (2, 3)), []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: ran.append(name))
    model(ids, torch.zeros(2, 2)).sum().backward()
    assert "head" in ran
    assert not [name for name in ran if "spare" in name or name == "fc"]
    assert network.parameter_count == sum(weight.numel() for weight in model.parameters())
    costs = netdsl.profile(network).total
    assert costs.parameters == costs.trainable_parameters == network.parameter_count
    assert costs.gradient_bytes == 4 * sum(w.numel() for w in model.parameters() if w.grad is not None)
    assert netdsl.loads(print_net(network.graph)).graph.weights() == network.graph.weights()


def test_unused_layers_do_not_stand_in_the_way_of_generation():
    model = netdsl.loads(IDLE.replace("input extra: [B, 2]", "").replace(", extra", "")).build(generate=True)
    ids = model.eval().generate(torch.tensor([[1, 2]]), 3, temperature=0)
    assert ids[0, 2:].tolist() == model(ids)[0, 1:-1].argmax(-1).tolist()


@pytest.mark.parametrize("call", ["unused()", "unused(3)", "unused(x, name='a')"])
def test_unused_takes_tensors(call):
    assert codes(f"input: [B, 4]\n{call}\nrelu()") == ["E_ARGUMENT"]


def test_weights_and_buffers_take_any_name():
    model = build(
        """
        input: [B, 2]
        for i in range(3):
            x = x * weight(2, name=f"a.{i}.scale") + buffer([1.0, 2.0], name=f"{i}")
            x += weight(2, name=f"w.{2 * i}")
        unused(weight(5, name="fc.weight"))
        out = x
        """
    )
    state, x = model.state_dict(), torch.randn(3, 2, dtype=torch.float64)
    assert len(state) == 10
    wanted = x
    for i in range(3):
        wanted = wanted * state[f"a.{i}.scale"] + torch.tensor([1.0, 2.0]) + state[f"w.{2 * i}"]
    torch.testing.assert_close((model(x), netdsl.freeze(model)(x)), (wanted, wanted))


def test_one_list_may_hold_weights_and_buffers():
    model = build(
        """
        input: [B, 2]
        for i in range(3):
            x = x * (buffer([1.0, 2.0], name="w") if i % 2 else weight(2, name="w"))
        out = x
        """
    )
    state, x = model.state_dict(), torch.randn(3, 2, dtype=torch.float64)
    torch.testing.assert_close(model(x), x * state["w.0"] * state["w.1"] * state["w.2"])


def test_random_names_give_their_keys_and_run_in_order():
    built = 0
    for seed in range(60):
        rng, lines, keys = random.Random(seed), [], []
        for _ in range(rng.randint(1, 4)):
            parts = [
                "a",
                "b",
                "0",
                "1",
                "01",
                "x-y",
                "{i}",
                "{i}",
                "a{i}",
                "{2 * i + 1}",
                "{5 - i}",
                "{i:02d}",
            ]
            names = [".".join(rng.choices(parts, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 2))]
            times = rng.randint(1, 4) if all("{" in name for name in names) else 1
            lines += [
                f"for i in range({times}):",
                *(f'    tanh(linear(2, name=f"{name}"))' for name in names),
            ]
            keys += [eval(f'f"{name}"', {"i": i}) for i in range(times) for name in names]
        source, prefix = "\n".join(lines), "inner." if seed % 2 else ""
        if prefix:
            source = "def block(x):\n    " + source.replace("\n", "\n    ") + '\nblock(name="inner")'
        source = f"input: [B, 2]\n{source}"
        if len(set(keys)) < len(keys) or any(a.startswith(f"{b}.") for a in keys for b in keys):
            assert set(codes(source)) == {"E_NAME"}, source
            continue
        model, x = build(source), torch.randn(3, 2, dtype=torch.float64)
        state, wanted, built = model.state_dict(), x, built + 1
        for key in keys:
            wanted = (wanted @ state.pop(f"{prefix}{key}.weight").T + state.pop(f"{prefix}{key}.bias")).tanh()
        assert not state, source
        torch.testing.assert_close(model(x), wanted, msg=source)
        graph = netdsl.loads(source).graph
        assert netdsl.loads(print_net(graph)).graph.weights() == graph.weights(), source
    assert built > 15
