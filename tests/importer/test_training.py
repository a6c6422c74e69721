"""What a module does in training, held against the module step for step."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netdsl
from tests.importer.oracle import Function, assert_same, imported

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def assert_trains_alike(module, net):
    """With a few steps of training, each followed by a call in eval mode."""
    runs = []
    for each in (net.build(weights=copy.deepcopy(module)), module):
        torch.manual_seed(0)
        random.seed(0)
        optimizer, results = torch.optim.SGD(each.parameters(), lr=0.05), []
        for step in range(4):
            optimizer.zero_grad()
            results.append(each.train()(torch.randn(5, 8)))
            results[-1].square().mean().backward()
            optimizer.step()
            with torch.random.fork_rng():
                results.append(each.eval()(step * X))
        runs.append((results, each))
    (ours, model), (theirs, _) = runs
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    return model


class ByHand(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.layer, self.norm, self.usual = nn.Linear(8, 8), norm, nn.BatchNorm1d(8)

    def forward(self, x):
        norm = self.norm
        tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
        return self.usual(F.batch_norm(self.layer(x), *tensors, self.training, 0.3).relu())


class Statistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))
        self.running_mean, self.running_var = nn.Buffer(torch.zeros(8)), nn.Buffer(torch.ones(8))


class Uncounted(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ByHand(nn.BatchNorm1d(8)),
        lambda: ByHand(nn.BatchNorm1d(8, momentum=None, affine=False)),
        lambda: ByHand(Statistics()),
        lambda: nn.Sequential(nn.Linear(8, 8), Uncounted(8), nn.ReLU(), nn.BatchNorm1d(8)),
    ],
)
def test_a_batch_norm_that_is_called_by_hand_counts_no_batches(make):
    module = make()
    net, _ = imported(module, X)
    assert "extern" not in net.source
    model = assert_trains_alike(module, net)
    ours, theirs = (
        sorted(int(count) for key, count in each.state_dict().items() if "num_batches" in key and count)
        for each in (model, module)
    )
    assert ours == theirs == [4]


def unused_before(self, x):
    self.norm(3 * x + 1)
    return self.norm(self.layer(x))


def unused_after(self, x):
    y = self.norm(self.layer(x))
    self.norm(self.layer(y).relu() + 1)
    self.norm(2 * x)
    return y


def unused_in_training(self, x):
    if self.training:
        self.norm(3 * x + 1)
    return self.norm(self.layer(x))


def never_used(self, x):
    self.norm(x + 1)
    return self.layer(x)


@pytest.mark.parametrize("function", [unused_before, unused_after, unused_in_training, never_used])
def test_a_call_whose_result_is_unused_still_updates_its_statistics(function):
    module = Function(function, layer=nn.Linear(8, 8), norm=nn.BatchNorm1d(8, momentum=0.4))
    net, said = imported(module, X)
    assert said == ""
    model = assert_trains_alike(module, net)
    torch.testing.assert_close(netdsl.to_checkpoint(model), dict(module.state_dict()))


def test_an_unused_call_of_an_extern_block_still_updates_its_statistics():
    def forward(self, x):
        self.norm(3 * x.unflatten(1, (2, 4)) + 1)
        return self.norm(self.layer(x).unflatten(1, (2, 4)))

    module = Function(forward, layer=nn.Linear(8, 8), norm=nn.InstanceNorm1d(2, track_running_stats=True))
    net, _ = imported(module, X)
    assert not module.norm.running_mean.any()
    assert_trains_alike(module, net)


def noisy(self, x):
    for layer in self.layers:
        if self.training:
            x = x + 0.1 * torch.randn_like(x)
        x = self.norm(layer(x)).relu()
    return x


def probabilities_in_eval(self, x):
    scores = self.layers[0](self.norm(x))
    return scores if self.training else scores.softmax(-1)


def either_layer(self, x):
    y = self.layers[0](x)
    return self.norm(x * (self.layers[1](y) if self.training else x) + y * (y if self.training else x))


def dropout_by_hand_in_both_modes(self, x):
    return self.layers[0](x) * (torch.rand_like(x) < 0.5).float() / 0.5


def one_mask_twice(self, x):
    mask = (torch.rand_like(x) < 0.5).float() / 0.5 if self.training else 1
    return x * mask + self.layers[0](x) * mask


def one_noise_twice(self, x):
    noise, deviation = torch.randn_like(x) if self.training else 0, torch.exp(0.5 * self.layers[0](x))
    return (x + noise * deviation) * (x - noise * deviation)


def rows_of_a_computed_table(self, x):
    return F.embedding((x[:, 0] > 0).long(), 2 * self.layers[0].weight, padding_idx=0)


def never_drops_a_layer(self, x):
    for layer in self.layers:
        if not (self.training and torch.rand([]) < 0.0):
            x = layer(x)
    return x


@pytest.mark.parametrize(
    "function",
    [
        noisy,
        probabilities_in_eval,
        either_layer,
        dropout_by_hand_in_both_modes,
        one_mask_twice,
        one_noise_twice,
        rows_of_a_computed_table,
    ],
)
def test_another_path_in_training_is_translated(function):
    module = Function(
        function, layers=nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), norm=nn.BatchNorm1d(8)
    )
    net, said = imported(module.eval(), X)
    assert said == ""
    assert_trains_alike(module, net)


def test_layer_drop_with_a_rate_of_zero_is_nothing():
    module = Function(never_drops_a_layer, layers=nn.ModuleList([nn.Linear(8, 8)]))
    net, said = imported(module, X)
    assert said == ""
    assert_same(module, net, X)


def drops_layers(draw):
    def forward(self, x):
        for layer in self.layers:
            if not (self.training and draw(self) < 0.5):
                x = x + layer(x)
        return x

    return Function(forward, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), own=random.Random(0))


def skips_norm(self, x):
    return self.layer(x) if self.training else self.norm(self.layer(x))


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (drops_layers(lambda self: torch.rand([])), "1"),
        (drops_layers(lambda self: random.random()), "1"),
        (drops_layers(lambda self: self.own.random()), "1"),
        (Function(skips_norm, layer=nn.Linear(8, 8), norm=nn.BatchNorm1d(8)), "1"),
        (nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8)), nn.ReLU()), "1.0"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), "1.parametrizations.weight.0"),
    ],
)
def test_what_cannot_be_translated_in_training_is_the_smallest_extern_block(body, path):
    module = nn.Sequential(nn.Linear(8, 8), body).eval()
    before = copy.deepcopy(module.state_dict())
    net, said = imported(module, X)
    assert f"`{path}` is an extern block" in said
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert_trains_alike(module, net)


def test_a_layer_that_runs_inside_an_extern_block_and_outside_stays_one():
    layer = nn.Linear(8, 8)
    gate = Function(lambda self, x: self.layer(x) if x.sum() > 0 else x, layer=layer)
    module = nn.Sequential(nn.Linear(8, 8), nn.Sequential(layer, gate))
    net, said = imported(module, X)
    assert "`1` is an extern block" in said
    assert_trains_alike(module, net)


def test_results_that_only_training_gives_are_left_out():
    def forward(self, x):
        y = self.body(x)
        return (self.head(y), self.extra(y)) if self.training else self.head(y)

    body, extra = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()) for _ in range(2))
    net, said = imported(module := Function(forward, body=body, head=nn.Linear(8, 2), extra=extra[:2]), X)
    assert "also gives `out_1`" in said and "also_run" not in net.source
    results = []
    for each in (net.build(weights=module), lambda x: module(x)[0]):
        torch.manual_seed(0)
        results.append(each(X))
    torch.testing.assert_close(*results)


def test_a_training_path_that_no_extern_block_can_hold():
    inner = drops_layers(lambda self: torch.rand([]))
    module = Function(lambda self, x: {"result": inner.function(self, x)}, layers=inner.layers)
    with pytest.raises(netdsl.CheckError, match="eval_only"):
        imported(module, X)
    with pytest.warns(UserWarning, match="path in eval mode"):
        net = netdsl.from_torch(module, X, eval_only=True)
    assert_same(module.eval(), net, X)
    assert "path in eval mode. In training mode it branches" in imported(module, X)[1]


def test_a_block_that_only_training_needs_says_how_to_do_without():
    module = drops_layers(lambda self: torch.rand([]))
    assert "pass `eval_only=True`" in imported(module, X)[1]
    with pytest.warns(UserWarning, match="path in eval mode"):
        assert "extern" not in netdsl.from_torch(module, X, eval_only=True).source


def remembers(self, x):
    if not self.training:
        return x
    self.earlier.append(x.detach().mean(0))
    return x + self.earlier[0]


def remembers_last(self, x):
    last, self.last = self.last, x.detach().mean(0) if self.training else self.last
    return x + (x if last is None or not self.training else last)


def starts_otherwise(self, x):
    if self.training and self.is_first:
        self.is_first = False
        return 2 * x
    return x


def warms_up(self, x):
    self.step += self.training
    return 2 * x if self.training and self.step > 2 else x


def counts_in_a_dict(self, x):
    self.counts["steps"] += self.training
    return 2 * x if self.training and self.counts["steps"] > 2 else x


def counts_in_a_tensor(self, x):
    if self.training:
        self.ticks += 1
    return x * (self.ticks > 2)


def keeps_dropout_on(self, x):
    return self.drop.train()(x)


@pytest.mark.parametrize(
    "function",
    [
        remembers,
        remembers_last,
        starts_otherwise,
        warms_up,
        counts_in_a_dict,
        counts_in_a_tensor,
        keeps_dropout_on,
    ],
)
def test_state_between_steps_makes_an_extern_block(function):
    state = {"earlier": [], "last": None, "is_first": True, "step": 0, "counts": {"steps": 0}}
    module = nn.Sequential(
        nn.Linear(8, 8), Function(function, **state, ticks=torch.zeros(()), drop=nn.Dropout())
    )
    net, said = imported(module, X)
    assert "`1` is an extern block" in said
    assert_trains_alike(module, net)


def test_what_is_only_kept_or_counted_is_no_state():
    def forward(self, x):
        self.calls_so_far += 1
        self.hidden = self.layer(x)
        self.seen.append(self.hidden.detach())
        return self.hidden.relu()

    net, said = imported(module := Function(forward, layer=nn.Linear(8, 8), calls_so_far=0, seen=[]), X)
    assert said == ""
    assert_trains_alike(module, net)


def test_an_extern_block_of_a_model_without_weights_keeps_its_sizes_free():
    module = nn.Sequential(nn.Linear(8, 8, device="meta"), nn.RReLU())
    net, said = imported(module, torch.randn(2, 5, 8))
    assert "extern block" in said and net.inputs["input"].shape == ("B", "T", 8)
