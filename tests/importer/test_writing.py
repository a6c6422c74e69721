"""An imported module reads as a person would write it, and its params give the original at other sizes."""

import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import netdsl
from netdsl.diagnostics.source import Source
from netdsl.formatter.program import formatted


def imported(module, *inputs):
    """Every text is formatted, and has its layout: the flat one would assign to `h_10`."""
    text = netdsl.from_torch(module, inputs).source
    assert formatted(Source(text)) == text
    assert "h_10" not in text
    return text


def assert_computes(text, module, *inputs, **params):
    model = netdsl.loads(text, params=params).build(weights=module).eval()
    torch.testing.assert_close(model(*inputs), module.eval()(*inputs), atol=1e-4, rtol=1e-4)
    back, theirs = netdsl.to_checkpoint(model), module.state_dict()
    assert all(torch.equal(tensor, theirs[key]) for key, tensor in back.items())
    return model


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.down = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.conv2(F.relu(self.bn1(self.conv1(x)))) + self.down(x))


class ResNet(nn.Module):
    def __init__(self, width=8, depths=(2, 1, 3), classes=5):
        super().__init__()
        self.stem, inputs = nn.Conv2d(3, width, 3), width
        for i, depth in enumerate(depths):
            stage = nn.Sequential()
            for j in range(depth):
                stage.append(BasicBlock(inputs, width << i, 2 if i and not j else 1))
                inputs = width << i
            self.add_module(f"layer{i + 1}", stage)
        self.fc = nn.Linear(inputs, classes)

    def forward(self, x):
        *layers, fc = self.children()
        for layer in layers:
            x = layer(x)
        return fc(x.mean((2, 3)))


def test_stages_are_loops_and_params_give_other_sizes():
    text = imported(ResNet(), torch.randn(2, 3, 16, 16))
    assert "def basic_block(x, channels, stride=1):" in text
    call = 'basic_block(width * 2**i, stride=2 if i > 0 and j == 0 else 1, name=f"layer{i + 1}.{j}")'
    assert f"for i, depth in enumerate(depths):\n    for j in range(depth):\n        {call}\n" in text
    assert 'name="fc")' in text and "linear(5" not in text and "weights" not in text
    other = {"width": 12, "depths": (1, 2, 2, 1), "classes": 7}
    assert_computes(text, ResNet(**other), torch.randn(1, 3, 21, 19), **other)


class Layer(nn.Module):
    def __init__(self, width, heads, rate):
        super().__init__()
        self.norm, self.qkv, self.proj = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.heads, self.rate = heads, rate

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        h = self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + (F.dropout(h, self.rate, self.training) if self.rate else h)


class Language(nn.Module):
    def __init__(self, vocab_size=11, d_model=16, num_layers=4, num_heads=2):
        super().__init__()
        self.config = {
            "vocab_size": vocab_size,
            "d_model": d_model,
            "num_layers": num_layers,
            "num_heads": num_heads,
        }
        self.embed, self.head = nn.Embedding(vocab_size, d_model), nn.Linear(d_model, vocab_size, bias=False)
        self.head.weight, self.spare = self.embed.weight, nn.Linear(2, 2)
        self.rates = torch.linspace(0, 0.3, num_layers).tolist()
        self.layers = nn.Sequential(*(Layer(d_model, num_heads, rate) for rate in self.rates))

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


def test_params_have_the_names_of_the_config_and_rates_rise():
    text = imported(Language(), torch.randint(11, (2, 5)))
    assert netdsl.loads(text).params == Language().config
    assert text.count("attention(") == 1 and "\n    if " not in text
    other = Language(13, 24, 6, 3)
    model = assert_computes(text, other, torch.randint(13, (3, 7)), **other.config)
    assert model.head.weight is model.embed.weight
    assert netdsl.to_checkpoint(model).keys() == other.state_dict().keys()
    rates = [each.p for each in model.modules() if isinstance(each, nn.Dropout)]
    assert rates == pytest.approx(other.rates[-len(rates) :]) and len(rates) >= 5


def test_a_model_that_was_never_loaded_has_the_originals_keys():
    module = Language()
    model = netdsl.loads(imported(module, torch.randint(11, (2, 5)))).build().eval()
    missing, unexpected = module.load_state_dict(netdsl.to_checkpoint(model), strict=False)
    assert (missing, unexpected) == (["spare.weight", "spare.bias"], [])
    ids = torch.randint(11, (2, 9))
    torch.testing.assert_close(model(ids), module.eval()(ids))


class Double(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Conv1d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.Conv1d(outputs, outputs, 1))


class UNet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        widths = [8 << level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(Double, [2, *widths], widths[:-1]))
        self.middle = nn.Conv1d(widths[-2], widths[-1], 1)
        self.up = nn.ModuleList(Double(3 * width, width) for width in widths[-2::-1])

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool1d(skips[-1], 2)
        x = self.middle(x)
        for up in self.up:
            x = up(torch.cat([skips.pop(), F.interpolate(x, scale_factor=2)], 1))
        return x


class Dense(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(Double(2 + 3 * at, 3) for at in range(depth))

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


class Recurrent(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.depth, self.cell = depth, Double(2, 2)

    def forward(self, x):
        for _ in range(self.depth):
            x = torch.tanh(x + self.cell(x))
        return x


@pytest.mark.parametrize("kind", [UNet, Dense, Recurrent])
def test_only_numbers_change_with_the_depth(kind):
    x, modules = torch.randn(2, 2, 64), [kind(4), kind(5)]
    texts = [imported(module, x) for module in modules]
    assert re.sub(r"\d+", "0", texts[0]) == re.sub(r"\d+", "0", texts[1])
    model = assert_computes(texts[1], modules[1], torch.randn(1, 2, 96))
    assert len(list(model.parameters())) == len(list(modules[1].parameters()))


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.head = BasicBlock(3, 4, 2), nn.Conv2d(4, 1, 1)

    def forward(self, left, right, ignored):
        same = self.head(self.tower(left) * self.tower(right))
        return same, left, same


def test_a_module_called_twice_is_shared_with_its_statistics():
    module, inputs = Siamese(), [torch.randn(2, 3, 8, 8) for _ in range(3)]
    text = imported(module, *inputs)
    assert 'tower = shared(basic_block, name="tower")' in text and "unused(ignored)" in text
    model = netdsl.loads(text).build(weights=module)
    torch.testing.assert_close(list(model(*inputs).values()), list(module(*inputs)))
    torch.testing.assert_close(model.state_dict(), dict(module.state_dict()))


@pytest.mark.parametrize("name", ["n0", 'say "hi"', "größe", "x{0}*y", "a^#b", "linear", "_step"])
def test_any_name_of_a_module_stays_text(name):
    kind = type(f"{name}\nimport os", (BasicBlock,), {})
    module = nn.Sequential()
    for suffix in ("", "1"):
        module.add_module(name + suffix, kind(3, 3, 1))
    x = torch.randn(2, 3, 5, 5)
    text = imported(module, x)
    assert "\nimport" not in text
    assert_computes(text, module, x)


class Tangle(nn.Module):
    """Calls its members in order, each on earlier tensors, as its seed decides."""

    def __init__(self, seed, depth):
        super().__init__()
        pick = random.Random(seed)
        self.sources = [
            (pick.choice([1, 1, 1, 2, 3]), pick.choice([0, 1, 2])) for _ in range(pick.randint(3, 5))
        ]
        self.members = nn.ModuleList(
            Tangle(pick.randint(0, 2), depth - 1) if depth and pick.random() < 0.8 else nn.Linear(4, 4)
            for _ in self.sources
        )

    def forward(self, x):
        seen = [x, x, x]
        for member, (back, other) in zip(self.members, self.sources, strict=True):
            h = member(seen[-back])
            seen.append(torch.tanh(h) - seen[-other] if other else h)
        return seen[-1] + 0.5 * seen[-2] + 0.25 * seen[-3]


@pytest.mark.parametrize("seed", range(5))
def test_any_wiring_keeps_its_layout(seed):
    module = Tangle(seed, 2)
    text = imported(module, torch.randn(2, 4))
    assert "def tangle" in text
    assert_computes(text, module, torch.randn(3, 4))


def stage(inputs, outputs):
    layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.Conv2d(outputs, outputs, 1), nn.ReLU()
    return nn.Sequential(*layers)


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = stage(3, 4), stage(4, 6), stage(10, 5)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat((x, F.interpolate(self.middle(F.max_pool2d(x, 2)), x.shape[2:])), 1))


def test_like_sequentials_share_a_def():
    text = imported(module := Helped(), torch.randn(2, 3, 8, 8))
    assert "def conv_block(x, channels):" in text and text.count("conv(") == 2
    assert_computes(text, module, torch.randn(1, 3, 9, 7))


class Pyramid(nn.Module):
    def __init__(self, levels, rounds_up):
        super().__init__()
        self.downs = nn.ModuleList(Double(4, 4) for _ in range(levels))
        self.ups, self.rounds_up = nn.ModuleList(Double(4, 4) for _ in range(levels)), rounds_up

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = F.max_pool1d(skips[-1], 2, ceil_mode=self.rounds_up)
        for up, skip in zip(self.ups, reversed(skips), strict=True):
            x = up(F.interpolate(x, skip.shape[2:]) + skip)
        return x


@pytest.mark.parametrize("rounds_up", [False, True])
def test_the_sizes_of_a_pyramid_follow_its_depth(rounds_up):
    text = imported(Pyramid(3, rounds_up), torch.randn(2, 4, 19))
    assert_computes(text, Pyramid(4, rounds_up), torch.randn(1, 4, 43), downs=4)


class Interleaved(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (self.heads, -1)).transpose(1, 2).chunk(3, -1)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_a_mapping_has_rules_for_stages_and_not_for_each_layer():
    module = nn.Sequential(*(nn.Sequential(*(Interleaved(heads) for _ in range(4))) for heads in (2, 4)))
    text = imported(module, torch.randn(2, 5, 8))
    assert text.count("split(") == 2
    assert_computes(text, module, torch.randn(1, 7, 8))


def test_a_mapping_keeps_the_numbers_that_a_layer_loses():
    blocks = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)) for _ in range(3)]
    text = imported(module := nn.Sequential(nn.Sequential(*blocks)), torch.randn(2, 4))
    assert text.count('mlp.up"') == 1
    assert_computes(text, module, torch.randn(3, 4))


def test_numbers_lose_the_error_of_their_arithmetic():
    text = imported(nn.BatchNorm1d(3, momentum=1 - 0.9997, eps=1.2345678e-5), torch.randn(4, 3))
    assert "momentum=0.0003," in text and "eps=1.2345678e-5" in text


def test_a_note_in_the_file_names_no_folder():
    class Steps(nn.Module):
        def forward(self, x):
            return sum(x[:, at] for at in range(x.shape[1]))

    with pytest.warns(UserWarning, match="This fixes"):
        source = netdsl.from_torch(Steps(), (torch.randn(2, 3, 4),)).source
    assert "# test_writing.py:" in source
