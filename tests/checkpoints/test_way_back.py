"""Modules as sources, rules that join and stack, and every rule backwards, against plain torch."""

import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import netdsl
from tests.checkpoints.test_mappings import assert_equal, load  # noqa: F401
from tests.importer.oracle import Function, imported
from tests.support import diagnostics


def program(rules, **shapes):
    lines = [
        f'weight({", ".join(map(str, shape))}, name="{key.replace("_", ".")}")'
        for key, shape in shapes.items()
    ]
    sums = " + ".join(f"mean(rearrange({line}, '... -> (...)'), 0)" for line in lines)
    return f"input x: [B, 2]\nx + {sums}\nweights: {{{rules}}}\n"


torch.manual_seed(0)
A, B, C = torch.randn(3, 4, 5), torch.randn(3, 2, 5), torch.randn(3, 4, 5)
#: The rules, a checkpoint, and the weights that it stands for.
CASES = {
    "rename": ('"^m": "", "a*": "b*"', {"m.a1.w": A}, {"b1.w": A}),
    "transpose": ('"a": transpose("b", axes=(2, 0, 1))', {"a": A}, {"b": A.permute(2, 0, 1)}),
    "split": (
        '"a": transpose(), "a": split("p", "q", axis=2, groups=2)',
        {"a": A},
        {"p": A.mT[..., 0::2], "q": A.mT[..., 1::2]},
    ),
    "kernel": ('"a": reshape("b", stored=(..., 1, 1))', {"a": A.view(12, 5, 1, 1)}, {"b": A.view(12, 5)}),
    "reshape": ('"a": reshape("b", stored=(3, -1, 5))', {"a": A}, {"b": A.view(12, 5)}),
    "add": ('"a": add(-1, "b")', {"a": A.round()}, {"b": A.round() - 1}),
    "join": ('("a", "c"): join("j", axis=1)', {"a.w": A, "c.w": C}, {"j.w": torch.cat([A, C], 1)}),
    "stack": ('"e.*": stack("e")', {f"e.{i}.w": A[i] for i in range(3)}, {"e.w": A}),
    "join, then stack": (
        '("a", "c"): join("j"), "e.*": stack("e")',
        {f"e.{i}.{name}": t[i] for i in range(3) for name, t in {"a": A, "c": C}.items()},
        {"e.j": torch.cat([A, C], 1)},
    ),
    "stack, then join": (
        '"e.*": stack("e"), ("a", "c"): join("j", axis=2)',
        {f"e.{i}.{name}": t[i] for i in range(3) for name, t in {"a": A, "c": C}.items()},
        {"e.j": torch.cat([A, C], 2)},
    ),
    "unstack, then split": (
        '"gu": unstack("e#.gu"), "gu": transpose(), "gu": split("g", "u", axis=1)',
        {"gu": torch.cat([A, B], 1)},
        {f"e{i}.{name}": t[i].T for i in range(3) for name, t in {"g": A, "u": B}.items()},
    ),
}


def source_of(rules, weights):
    return program(rules, **{key.replace(".", "_"): t.shape for key, t in weights.items()})


@pytest.mark.parametrize(("rules", "theirs", "ours"), CASES.values(), ids=CASES)
def test_each_rule_loads(load, rules, theirs, ours):  # noqa: F811
    assert_equal(load(source_of(rules, ours), theirs), ours)


@pytest.mark.parametrize("was_loaded", [True, False])
@pytest.mark.parametrize(("rules", "theirs", "ours"), CASES.values(), ids=CASES)
def test_each_rule_runs_backwards(rules, theirs, ours, was_loaded, tmp_path):
    net = netdsl.loads(netdsl.loads(source_of(rules, ours), dims={"B": 2}).source)
    model = net.build(weights=theirs if was_loaded else None)
    model.load_state_dict(ours)
    back = netdsl.to_checkpoint(model)
    assert_equal(back, theirs)
    save_file(back, tmp_path / "writable.safetensors")


def test_unequal_parts_are_joined_and_given_back():
    theirs = {"a": A, "b": B}
    model = netdsl.loads(program('("b", "a"): join("j", axis=1)', j=(3, 6, 5))).build(weights=theirs)
    assert torch.equal(model.j, torch.cat([B, A], 1))
    assert_equal(netdsl.to_checkpoint(model), theirs)


@pytest.mark.parametrize("indexes", [(0, 1), (0, 1, 3), (0, 1, 2, 3)])
def test_a_stack_must_be_filled_exactly(indexes):
    net = netdsl.loads(program('"e.*": stack("e")', e=(3, 4, 5)))
    with pytest.raises(netdsl.CheckError, match=f"one of {len(indexes)} tensors"):
        net.build(weights={f"e.{index}": A[0] for index in indexes})


def test_a_constant_comes_off_exactly_until_the_weight_changes():
    model = netdsl.loads(program('"a": add(1, "b")', b=(3, 4, 5))).build(weights={"a": A / 1000})
    assert_equal(netdsl.to_checkpoint(model), {"a": A / 1000})
    model.b.data.fill_(3)
    assert_equal(netdsl.to_checkpoint(model), {"a": torch.full_like(A, 2)})


def test_names_that_no_rule_can_undo_come_from_a_checkpoint():
    net = netdsl.loads(program('"net": "", "s*.*": "b#"', b0=(3, 4, 5), b1=(3, 4, 5)))
    theirs = {"net.s1.0": A, "net.s2.0": C}
    assert_equal(netdsl.to_checkpoint(net.build(weights=theirs)), theirs)
    fresh = net.build()
    expected = {"net.s1.0": fresh.b0.data, "net.s2.0": fresh.b1.data}
    assert_equal(netdsl.to_checkpoint(fresh, like=theirs), expected)
    with pytest.warns(UserWarning, match="like="):
        netdsl.to_checkpoint(fresh)


@pytest.mark.parametrize(
    "rules",
    [
        '"a": join("j")',
        '"e": stack("j")',
        '"e.*": stack("j.*")',
        '"e": unstack("j")',
        '"e": add("j")',
        '"e": reshape(stored=(-1, -1))',
    ],
)
def test_a_malformed_rule_is_an_error(rules):
    assert [found.code for found in diagnostics(program(rules, j=(2, 2)))] == ["E_ARGUMENT"]


def test_a_module_gives_its_parameters_and_all_its_buffers():
    source = """
input ids: int64[B, T]
x = embedding(ids, 7, 4, name="embed") * buffer(tensor([0.0, 0.0, 0.0, 0.0]), name="gain")
linear(x, 7, bias=False, name="head", tie="embed")
"""
    module = nn.ModuleDict({"embed": nn.Embedding(7, 4), "head": nn.Linear(4, 7, bias=False)})
    module.head.weight = module.embed.weight
    module.register_buffer("gain", torch.randn(4), persistent=False)
    module.register_buffer("unused", torch.randn(2), persistent=False)
    model, ids = netdsl.loads(source).build(weights=module), torch.tensor([[1, 5]])
    expected = module.head(module.embed(ids) * module.gain)
    torch.testing.assert_close(model(ids), expected)
    assert model.head.weight is model.embed.weight
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert torch.equal(module.head(module.embed(ids) * module.gain), expected)


def test_an_imported_squeeze_excite_goes_back_to_its_convolutions():
    def forward(m, x):
        return x * m.b(m.a(x.mean((2, 3), keepdim=True)).relu()).sigmoid()

    module = Function(forward, a=nn.Conv2d(6, 2, 1), b=nn.Conv2d(2, 6, 1))
    net, _ = imported(module, torch.randn(2, 6, 5, 5))
    assert "squeeze_excite(" in net.source
    # A model that is filled through its own keys remembers no other shapes.
    model = net.build(weights=net.build(weights=module).state_dict())
    torch.testing.assert_close(netdsl.to_checkpoint(model), module.state_dict(), rtol=0, atol=0)


def test_shares_of_a_distributed_model_are_refused(request):
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    request.addfinalizer(torch.distributed.destroy_process_group)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    shares = {"n0.weight": DTensor.from_local(torch.ones(1, 3), mesh, [Shard(0)])}
    with pytest.raises(ValueError, match=r"one process's share of 'n0\.weight'"):
        netdsl.loads("input: [B, 3]\nlinear(2, bias=False)").build(weights=shares)


def test_an_extern_is_copied_from_the_module():
    module, x = nn.Sequential(), torch.randn(2, 3)
    module.body = nn.ModuleDict({"odd": nn.Linear(3, 2)})
    source = "input: [B, 3]\nextern body_odd(x: [B, 3]) -> [B, 2]\nbody_odd()\n"
    source += 'weights: {"body.odd": "body_odd"}'
    model = netdsl.loads(source).build(weights=module)
    assert torch.equal(model(x), module.body.odd(x))
    assert model.body_odd.weight.data_ptr() != module.body.odd.weight.data_ptr()
    assert_equal(netdsl.to_checkpoint(model), dict(module.state_dict()))


@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize("spelling", [nn.utils, nn.utils.parametrizations])
def test_weight_norm_is_folded_and_given_back(spelling, dim, tmp_path):
    def make():
        with warnings.catch_warnings(action="ignore"):
            return nn.Sequential(spelling.weight_norm(nn.Conv1d(3, 4, 2), dim=dim))

    module, x = make(), torch.randn(2, 3, 5)
    for parameter in module.parameters():
        parameter.data.normal_()
    save_file(module.state_dict(), tmp_path / "normed.safetensors")
    # The last two rules were once the way to load such a file, and gave wrong weights.
    rules = '"0": "conv", "weight_v": "weight", "weight_g": None'
    net = netdsl.loads(f'input: [B, 3, T]\nconv1d(4, 2, name="conv")\nweights: {{{rules}}}')
    for weights in (tmp_path / "normed.safetensors", module):
        model = net.build(weights=weights)
        torch.testing.assert_close(model(x), module(x))
        assert_equal(netdsl.to_checkpoint(model), dict(module.state_dict()))
    if dim is not None:
        source = net.source.replace("name=", f"weight_norm=True, weight_norm_dim={dim}, name=")
        normed = netdsl.loads(source.replace(', "weight_v": "weight", "weight_g": None', "")).build(
            weights=module
        )
        torch.testing.assert_close(normed(x), module(x))
        assert_equal(netdsl.to_checkpoint(normed), dict(module.state_dict()))
    model.conv.weight.data[0] = 0
    module.load_state_dict(netdsl.to_checkpoint(model))
    torch.testing.assert_close(module(x), model(x))
