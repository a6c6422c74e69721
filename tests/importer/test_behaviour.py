"""Sizes, training, what cannot be translated, and the original's safety."""

import copy
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import netdsl
from tests.importer.oracle import Function, assert_same, imported


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 4, stride=4), nn.ConvTranspose2d(4, 3, 4, stride=4)

    def forward(self, image):
        return torch.cat([self.up(self.down(image)), image], 1)


def test_the_layers_give_the_requirements():
    net, said = imported(module := UNet(), torch.randn(2, 3, 8, 12))
    assert net.inputs == {"image": (("B", 3, "H", "W"), "float32")}
    assert (net.requires, said) == (["H % 4 == 0", "W % 4 == 0"], "")
    assert_same(module, net, torch.randn(1, 3, 20, 4))


def test_the_originals_own_guards_become_requirements():
    def forward(self, x):
        assert x.shape[1] % 3 == 0
        if x.size(1) > 20:
            raise ValueError("too long")
        return x * 2

    net, _ = imported(Function(forward), torch.randn(2, 6))
    assert net.requires == ["T % 3 == 0", "T <= 18"]


def test_a_branch_on_a_size_keeps_to_its_side():
    module = Function(lambda self, x: x * 2 if x.shape[1] < 10 else x * 3)
    assert imported(module, torch.randn(2, 6))[0].requires == ["T <= 9"]
    assert imported(module, torch.randn(2, 16))[0].requires == ["T >= 10"]


@pytest.mark.parametrize("size", [8, 7])
def test_a_branch_that_only_skips_work_restricts_nothing(size):
    def forward(self, x):
        height, width = x.shape[2:]
        even = math.ceil(height / 2) * 2, math.ceil(width / 2) * 2
        if even != (height, width):
            x = F.interpolate(x, even, mode="bilinear")
        return F.pixel_unshuffle(x, 2)

    net, _ = imported(module := Function(forward), torch.randn(2, 3, size, size + 2))
    assert net.requires == []
    assert_same(module, net, *(torch.randn(1, 3, *sides) for sides in [(4, 4), (5, 4), (4, 9), (3, 3)]))


def test_a_test_that_changes_nothing_leaves_the_guards_of_both_its_branches():
    module = Function(lambda self, x: x * 2 if min(x.shape[1], x.shape[2]) > 3 else x)
    assert imported(module, torch.randn(2, 6, 8))[0].requires == ["T >= 4", "S >= 4"]


def test_a_loop_over_a_size_fixes_it_and_says_so():
    net, said = imported(
        Function(lambda self, x: sum(x[:, at] * at for at in range(x.size(1)))), torch.randn(2, 3, 4)
    )
    assert net.inputs["x_0"].shape == ("B", 3, "T")
    assert "fixes axis 1 of `x_0` at 3" in said
    assert "fixes axis 1" in net.source


def test_a_flattened_image_is_fixed_and_a_batch_of_one_is_not():
    module = Function(
        lambda self, x: self.fc(self.conv(x).view(-1, 72)), conv=nn.Conv2d(1, 2, 3), fc=nn.Linear(72, 5)
    )
    net, said = imported(module, torch.zeros(1, 1, 8, 8))
    assert "fixes axis 2 of `x_0` at 8 and axis 3" in said
    assert net.inputs["x_0"].shape == ("B", 1, 8, 8)
    assert_same(module, net, torch.randn(4, 1, 8, 8))


def test_inputs_and_outputs_keep_their_names_and_order():
    class Net(nn.Module):
        def forward(self, x, scale=1.0, mask=None, extra=None):
            return {"sum": x.sum(1) * scale, "both": (x * mask, extra["bias"] + 1)}

    x = torch.randn(2, 5)
    net, said = imported(Net(), x, extra={"bias": torch.randn(3)}, mask=x > 0, scale=3.0)
    assert (list(net.inputs), list(net.outputs)) == (["x", "mask", "extra_bias"], ["sum", "both_0", "both_1"])
    assert "`scale=3.0`" in said


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.fc, self.norm, self.drop, self.rate = (
            nn.Linear(4, 4),
            nn.BatchNorm1d(4, momentum=0.3),
            nn.Dropout(0.25),
            rate,
        )

    def forward(self, x):
        branch = self.drop(self.norm(self.fc(x)))
        if self.training:
            branch = branch * branch.new_empty(len(x), 1).bernoulli_(1 - self.rate).div_(1 - self.rate)
        return x + branch


def test_training_is_the_same_step_for_step():
    module = nn.Sequential(first := Block(0.5), Block(0.2), first, nn.Linear(4, 4), nn.Linear(4, 4))
    module[3].weight = module[4].weight
    module[1].requires_grad_(False)
    net, said = imported(module.eval(), torch.randn(2, 4))
    assert not said
    model = net.build(weights=module)
    for each in (model, module.train()):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01)
        torch.manual_seed(0)
        for _ in range(3):
            optimizer.zero_grad()
            each(torch.randn(16, 4)).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(netdsl.to_checkpoint(model), dict(module.state_dict()))


def test_noise_that_is_only_for_training():
    def forward(self, x):
        mean, log_var = self.fc(x).chunk(2, 1)
        return mean + torch.randn_like(mean) * torch.exp(0.5 * log_var) if self.training else mean

    net, said = imported(module := Function(forward, fc=nn.Linear(4, 6)), torch.randn(2, 4))
    assert not said
    assert_same(module.train(), net, torch.randn(5, 4))
    assert_same(module.eval(), net, torch.randn(5, 4))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, incoming):
        (x,) = ctx.saved_tensors
        return incoming * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, incoming):
        return -incoming


def without_gradients(self, x):
    with torch.no_grad():
        gate = self.layer(x).sigmoid()
    return gate * x + x.data


@pytest.mark.parametrize(
    ("function", "is_extern"),
    [
        (without_gradients, False),
        (lambda self, x: Swish.apply(self.layer(x)), False),
        (lambda self, x: checkpoint(self.layer, x, use_reentrant=True), False),
        (lambda self, x: checkpoint(self.layer, x, use_reentrant=False), False),
        (lambda self, x: Reverse.apply(self.layer(x)), True),
        (lambda self, x, apply=Reverse.apply: apply(self.layer(x)), True),
    ],
)
def test_gradients_are_the_originals(function, is_extern):
    module = nn.Sequential(nn.Linear(4, 4), Function(function, layer=nn.Linear(4, 4)))
    net, _ = imported(module, torch.randn(2, 4))
    assert ("\nextern " in f"\n{net.source}") == is_extern
    x = torch.randn(3, 4, requires_grad=True)
    gradients = []
    for each in (net.build(weights=module), module):
        each(x).sum().backward()
        gradients.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*gradients)


def test_a_batch_norm_that_its_owner_keeps_in_eval_mode_stays_frozen():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    module(torch.randn(9, 4))
    module[1].eval()
    net, _ = imported(module, torch.randn(2, 4))
    assert_same(module, net, torch.randn(5, 4))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        if x.sum() > 0:
            return self.fc(x)
        return -x


def test_a_branch_on_the_data_is_the_smallest_extern_block():
    inner = Function(lambda self, x: self.gate(self.before(x)), before=nn.Linear(4, 4), gate=Gate())
    module = Function(lambda self, x: self.head(self.body(x)), body=inner, head=nn.Linear(4, 2))
    net, said = imported(module, torch.randn(2, 5, 4))
    assert "extern body_gate(" in net.source
    assert f"test_behaviour.py:{Gate.forward.__code__.co_firstlineno + 1}" in said
    assert "branches on the values" in net.source
    assert net.parameter_count == 30
    assert_same(module, net, torch.full((1, 3, 4), 9.0), torch.full((3, 7, 4), -9.0))


def test_a_branch_at_the_top_makes_the_whole_module_an_extern_block():
    net, _ = imported(Gate(), torch.randn(2, 4))
    assert "The whole module is not translated: it branches" in net.source


def keep_an_average(self, x):
    if self.training:
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
    return x - self.average


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * x.max().item(),
        lambda self, x: x + x[x > 0].mean(),
        lambda self, x: torch.from_numpy(x.detach().numpy() * 2),
        lambda self, x: torch.lgamma(x),
        keep_an_average,
        lambda self, x: F.dropout(x, 0.5),
    ],
)
def test_nothing_is_baked_in(function):
    module = nn.Sequential(nn.Linear(4, 4), Function(function))
    module[1].register_buffer("average", torch.zeros(4))
    net, said = imported(module, torch.randn(2, 4))
    assert "is an extern block" in said
    assert_same(module.train(), net, torch.randn(5, 4))
    assert_same(module.eval(), net, torch.randn(5, 4))


def test_tests_of_the_data_that_change_nothing_need_no_extern():
    def forward(self, x):
        assert not x.isnan().any()
        if (x > 100).any():
            print("large")
        return x + 1

    net, said = imported(Function(forward), torch.randn(2, 4))
    assert "extern" not in net.source
    assert "A check of the data" in said


@pytest.mark.parametrize("source", [itertools.count(1).__next__, random.SystemRandom().random])
def test_a_module_that_no_program_matches_is_refused(source):
    def forward(self, x):
        return x * source()

    with pytest.raises(netdsl.CheckError, match="differs by") as caught:
        netdsl.from_torch(Function(forward), torch.randn(2, 4))
    assert caught.value.code == "E_IMPORT"


def test_the_original_its_inputs_and_the_random_state_are_left_as_they_were():
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).train()
    nn.init.zeros_(module[1].weight)
    x = torch.randn(2, 4)
    before = copy.deepcopy((module.state_dict(), x, torch.get_rng_state()))
    netdsl.from_torch(module, x)
    torch.testing.assert_close((module.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(part.training and "forward" not in vars(part) for part in module.modules())
    assert not torch.compiler.is_compiling()
    assert not {"int", "len"} & globals().keys()


def sinusoids(length, width):
    angles = torch.arange(length)[:, None] * torch.exp(torch.arange(0, width, 2) * -math.log(10000.0) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def relative_positions(side):
    cells = torch.cartesian_prod(*[torch.arange(side)] * 2)
    return ((cells[:, None] - cells + side - 1) * torch.tensor([2 * side - 1, 1])).sum(2)


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize(
    "table",
    [
        sinusoids(500, 16)[None],
        torch.ones(1, 1, 64, 64).tril(),
        torch.full((40, 40), -math.inf).triu(1),
        relative_positions(7),
        F.pad(relative_positions(6), (1, 0, 1, 0), value=200),
        torch.arange(3, 900, 3).expand(2, -1),
        torch.tensor([0.485, 0.456, 0.406]),
    ],
    ids=["sinusoids", "triangle", "infinities", "relative", "bordered", "range", "short"],
)
def test_a_table_is_written_as_its_formula(table, is_saved):
    module = Function(lambda self, x: (x + 1, self.table * 1))
    module.register_buffer("table", table, persistent=is_saved)
    net, said = imported(module, torch.randn(2, 4))
    assert len(net.source) < 1200
    assert not said
    model = net.build()
    assert len(model.state_dict()) == is_saved
    torch.testing.assert_close(list(model(torch.randn(2, 4)).values())[1], table, atol=1e-4, rtol=0)


def test_a_table_without_a_formula_must_be_loaded():
    module = Function(lambda self, x: x @ self.table)
    module.register_buffer("table", torch.randn(4, 300))
    net, said = imported(module, torch.randn(2, 4))
    assert "not in this file" in said
    assert_same(module, net, torch.randn(3, 4))
    with pytest.raises((ValueError, netdsl.CheckError), match="table"):
        net.build()


def test_half_precision_and_the_meta_device():
    net, said = imported(UNet().bfloat16(), torch.randn(2, 3, 8, 8).bfloat16())
    assert "bfloat16" in said
    with torch.device("meta"):
        empty = UNet()
    assert imported(empty, torch.empty(2, 3, 8, 8, device="meta"))[0].table() == net.table()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((UNet, ()), "make an instance"),
        ((UNet(), ()), "missing a required argument: 'image'"),
        ((UNet(), (3,)), "needs an example"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        netdsl.from_torch(*arguments)
