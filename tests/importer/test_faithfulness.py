"""What a comparison of results in eval mode cannot show."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import netdsl
from tests.importer.oracle import Function, assert_same, imported

X = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))


def around(module):
    return nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 4), module)


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.BatchNorm1d(5)
        self.body[0].register_forward_hook(lambda layer, args, result: setattr(self, "seen", result))
        self.last = lambda x: self.norm(x)

    def forward(self, x):
        return self.last(self.body(x)) + self.seen


def test_hooks_and_lambdas_that_name_self_reach_the_copy():
    (module := Hooked())(X)
    before, seen = copy.deepcopy(module.state_dict()), module.seen
    net, said = imported(module, X)
    assert module.seen is seen and said == ""
    torch.testing.assert_close(module.state_dict(), before)
    assert_same(module, net, torch.randn(3, 5, 4))


class KeepsNormFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()


class NeverTrains(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training=False)


@pytest.mark.parametrize("module", [KeepsNormFrozen(nn.BatchNorm1d(5)), nn.Sequential(NeverTrains(5))])
def test_statistics_that_training_leaves_alone(module):
    net, _ = imported(module, X)
    module.train()
    assert_same(module, net, X, 3 * X)


def copied_without_gradient(self, x):
    with torch.no_grad():
        y = x.clone()
    return x * y


def changed_without_gradient(self, x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(-1, 1)
    return y


def changed_through_data(self, x):
    y = x * 2
    y.data.clamp_(-1, 1)
    return y


class ClipsGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-10, 10)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "function",
    [
        copied_without_gradient,
        changed_without_gradient,
        changed_through_data,
        lambda self, x: x * torch.tensor(x),
        lambda self, x: 100 * ClipsGradient.apply(x),
    ],
)
def test_gradients(function):
    module = around(Function(function))
    model, x = imported(module, X)[0].build(weights=module), X.clone().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (model, module)))


def both_tests(self, x):
    return -x if x.max() > 100 and x.min() < -100 else x


def both_flags(self, x):
    is_high, is_low = bool(x.max() > 100), bool(x.min() < -100)
    return -x if is_high and is_low else x


def until_small(self, x):
    while x.abs().max() > 100:
        x = x / 2
    return x


@pytest.mark.parametrize("function", [both_tests, both_flags, until_small])
def test_data_that_the_example_does_not_have(function):
    module = Function(function)
    assert_same(module, imported(module, X)[0], X, 1000 * X)


@pytest.mark.parametrize(
    ("function", "length", "requirement"),
    [
        (lambda self, x: x[:, :3] if x.size(1) < 5 else x, 13, "T >= 5"),
        (lambda self, x: x[:, -100:] if x.size(1) > 5 else x, 3, "T <= 99"),
    ],
)
def test_a_branch_that_cuts_is_not_taken_for_idle(function, length, requirement):
    assert imported(Function(function), torch.randn(2, length))[0].requires == [requirement]


def test_either_of_two_tests_only_skips_work():
    def forward(self, x):
        height, width = (math.ceil(size / 2) * 2 for size in x.shape[2:])
        if height != x.size(2) or width != x.size(3):
            x = F.interpolate(x, (height, width), mode="bilinear")
        return F.pixel_unshuffle(x, 2)

    net, _ = imported(module := Function(forward), torch.randn(2, 3, 8, 10))
    assert net.requires == []
    assert_same(module, net, torch.randn(1, 3, 4, 7), torch.randn(1, 3, 5, 2))


def test_a_part_of_a_bias_that_is_zeroed_in_every_call():
    def forward(self, x):
        bias = self.layer.bias.clone()
        bias[2:4].zero_()
        return F.linear(x, self.layer.weight, bias)

    module = Function(forward, layer=nn.Linear(4, 6))
    module.layer.bias.data[2:4] = 0
    net, _ = imported(module, X)
    nn.init.normal_(module.layer.bias)
    assert_same(module, net, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x / x.size(1) ** 0.5,
        lambda self, x: x * (1 / math.sqrt(x.size(1))),
        lambda self, x: x.size(1) ** -0.5 * x,
        lambda self, x: (x @ torch.eye(4)).unflatten(1, (-1, 5)).view(-1, 5, 4),
    ],
)
def test_the_length_stays_free(function):
    net, said = imported(module := Function(function), X)
    assert said == ""
    assert_same(module, net, torch.randn(3, 15, 4))


def test_a_root_that_is_used_as_a_size_fixes_it():
    module = Function(lambda self, x: x.unflatten(1, (int(x.size(1) ** 0.5), -1)))
    assert "axis 1 of `x_0` at 9" in imported(module, torch.randn(2, 9))[1]


def moving_average(self, x):
    y = x - self.mean
    if self.training:
        self.mean = 0.9 * self.mean + 0.1 * x.mean().detach()
    return y


def warms_up(self, x):
    self.step += 1
    return 2 * x if self.step > 1000 else x


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (Function(moving_average, mean=torch.zeros(())), "it changes `2.mean`"),
        (Function(warms_up, step=0), "changes `2.step`"),
        (Function(lambda self, x: 0 * x if self.training and random.random() < 1e-9 else x), "`random`"),
        (Function(lambda self, x: 0 * x if np.random.rand() < 1e-9 else x), "numpy"),
        (Function(lambda self, x: self.layers[0](x), layers=[nn.Linear(4, 4)]), "nn.ModuleList"),
    ],
)
def test_what_python_does_on_the_side_is_told(module, words):
    state = random.getstate()
    assert words in imported(around(module), X)[1]
    assert random.getstate() == state


class Scaled(nn.Module):
    def forward(self, x, factor):
        return x * factor if self.training else x


def test_a_training_path_of_a_module_that_takes_a_number():
    module = Function(lambda self, x: self.part(self.layer(x), 2), part=Scaled(), layer=nn.Linear(4, 4))
    net, said = imported(module, X)
    assert said == ""
    assert_same(module.train(), net, X)
    assert_same(module.eval(), net, X)


def test_hooks_on_gradients_and_shared_memory_are_told():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[0].bias.register_hook(lambda gradient: 0 * gradient)
    module[1].weight.data = module[0].weight.data
    said = imported(module, X)[1]
    assert "gradients of `0.bias`" in said and "`0.weight` and `1.weight`" in said


def test_an_error_that_the_module_catches_fixes_the_size():
    def forward(self, x):
        try:
            return x.view(x.size(0), -1, 32)
        except RuntimeError:
            return x

    assert imported(Function(forward), X)[0].inputs["x_0"].shape == ("B", 5, 4)


def test_a_module_of_torchs_layers_alone_is_blamed_at_the_call():
    with pytest.raises(netdsl.CheckError, match=r"(?s)test_faithfulness\.py.*in_features=4"):
        netdsl.from_torch(nn.Sequential(nn.Linear(3, 2)), X)


def test_code_that_wants_plain_ints_is_not_said_to_crash():
    def forward(self, x):
        assert isinstance(x.size(1), int)
        return x

    assert imported(Function(forward), X)[1] == ""
    module = Function(lambda self, x: x / np.sqrt(x.size(1)))
    net, said = imported(module, X)
    assert "axis 1 of `x_0` at 5" in said
    assert_same(module, net, torch.randn(3, 5, 4))


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.arange(20)[:, None] * torch.tensor([1, 0.01])
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.register_buffer("tril", torch.ones(20, 20).tril())
        self.register_buffer("noise", torch.randn(4, 100), persistent=False)
        self.query, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        length = x.size(1)
        x = x + self.pe[:length]
        scores = (self.query(x) @ x.mT).masked_fill(self.tril[:length, :length] == 0, -math.inf)
        y = scores.softmax(-1) @ x
        return self.attention(self.attention(y, y, y)[0], x, x)[0] @ self.noise


def test_the_original_takes_back_all_its_keys():
    net, said = imported(module := WithTables(), X)
    assert "compute `pe` and `tril`" in said
    model = assert_same(module, net, X)
    torch.testing.assert_close(netdsl.to_checkpoint(model), module.state_dict())
    torch.testing.assert_close(netdsl.to_checkpoint(copy.deepcopy(model), like=module), module.state_dict())


def test_one_attention_for_self_and_cross_gives_its_keys_back():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    module = Function(lambda self, x: self.a(self.a(x, x, x)[0], x, x)[0], a=attention)
    model = imported(module, X)[0].build(weights=module)
    torch.testing.assert_close(netdsl.to_checkpoint(model), module.state_dict())


@pytest.mark.parametrize(
    ("layer", "advice"),
    [
        (nn.BatchNorm1d(4), "num_features=5"),
        (nn.GroupNorm(2, 4), "num_channels=5"),
        (nn.LayerNorm(6), "normalized_shape=4"),
        (nn.LayerNorm((4, 4)), "normalized_shape=[5, 4]"),
        (nn.LSTM(6, 2), "input_size=4"),
        (nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), "embed_dim=4"),
    ],
)
def test_a_crash_names_the_right_width(layer, advice):
    with pytest.raises(netdsl.CheckError) as caught:
        imported(Function(lambda self, x: self.layer(x), layer=layer), X)
    assert all(words in str(caught.value) for words in ("test_faithfulness.py", "[B, 5, 4]", advice))


SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_a_llama_from_the_meta_device_loads_a_checkpoint_and_generates_with_its_mask():
    config = transformers.LlamaConfig(**SMALL, vocab_size=50, use_cache=False, eos_token_id=None)
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(config)
    ids, mask = torch.randint(50, (2, 5)), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    net, said = imported(empty, ids, attention_mask=mask)
    assert "rope=True" in net.source and said == ""
    original = transformers.LlamaForCausalLM(config).eval()
    model = net.build(weights=original.state_dict(), generate=True).eval()
    expected = original.generate(ids, attention_mask=mask, max_new_tokens=4, do_sample=False)
    assert torch.equal(model.generate(ids, 4, attention_mask=mask), expected)
    assert torch.equal(model.generate(ids[1:], 4), expected[1:])


@pytest.mark.parametrize("kind", ["bert", "vit"])
def test_an_encoder_of_transformers(kind):
    settings = {"image_size": 8, "patch_size": 4} if kind == "vit" else {"vocab_size": 50}
    module = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SMALL, **settings))
    first, other = (
        (torch.randn(2, 3, 8, 8), torch.randn(3, 3, 8, 8))
        if kind == "vit"
        else (torch.randint(50, (2, 5)), torch.randint(50, (3, 9)))
    )
    net, _ = imported(module.eval(), first)
    assert "attention(" in net.source and "extern" not in net.source
    module.load_state_dict(netdsl.to_checkpoint(assert_same(module, net, other)))
