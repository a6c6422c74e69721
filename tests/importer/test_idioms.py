"""Each idiom, in the ways that people write it, and near misses that must stay as they are."""

import math
import re
from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import netdsl

WIDTH, HEADS, HEAD = 24, 4, 6
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Net(nn.Module):
    """A module whose `forward` is `function(self, x)`. Shapes become weights, and tensors buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part, persistent=False)
            else:
                setattr(self, name, nn.Parameter(torch.randn(part) / 2) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(self, x)


class Pair(Net):
    def forward(self, x, other):
        return self.function(self, x, other)


def tokens(batch, length):
    return (torch.randn(batch, length, WIDTH),)


def images(batch, length):
    return (torch.randn(batch, 6, length, length + 2),)


def padded(batch, length):
    """With padding on the right, on the left, and throughout."""
    keep = torch.ones(batch, length, dtype=torch.bool)
    keep[0, -2:], keep[1, :3], keep[2:3] = False, False, False
    return (*tokens(batch, length), keep)


def right_padded(batch, length):
    return (*tokens(batch, length), torch.arange(length) < length - torch.arange(batch)[:, None])


def results_and_gradients(module, inputs):
    x = inputs[0].clone().requires_grad_(inputs[0].is_floating_point())
    results = torch.utils._pytree.tree_leaves(module(x, *inputs[1:]))
    return [*results, *(torch.autograd.grad(results[0].sin().sum(), x) if x.requires_grad else ())]


def imported(module, inputs=tokens, length=11):
    """The program, once it has given the module's results at another size, and its weights back."""
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    source = netdsl.from_torch(module.eval(), inputs(2, 7)).source
    model, other = netdsl.loads(source).build(weights=module).eval(), inputs(3, length)
    ours, theirs = (results_and_gradients(each, other) for each in (model, module))
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=1e-4)
    back = netdsl.to_checkpoint(model)
    for key, weight in module.named_parameters():
        assert torch.equal(back[key], weight)
    assert sum(weight.numel() for weight in model.parameters()) == sum(map(torch.numel, module.parameters()))
    return re.sub(r"\s+", " ", source.partition("\nweights:")[0])


def assert_has(source, *parts):
    """A part that starts with `-` must be absent."""
    for part in parts:
        is_as_expected = (part.lstrip("-") in source) != part.startswith("-")
        assert is_as_expected, f"{part}: {source}"


@pytest.mark.parametrize(
    "function, parts",
    [
        (
            lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
            ["gelu(", '"tanh")'],
        ),
        (lambda x: x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))), ["gelu(", '"tanh")']),
        (lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.41421)), ["gelu(", "-tanh"]),
        (lambda x: x * torch.sigmoid(1.702 * x), ["quick_gelu("]),
        (lambda x: x / (1 + torch.exp(-x)), ["silu("]),
        (lambda x: x * torch.tanh(F.softplus(x)), ["mish("]),
        (lambda x: x * F.relu6(x + 3) / 6, ["hardswish("]),
        (lambda x: x * torch.sigmoid(1.7 * x), ["-gelu", "-silu"]),
        (lambda x: (x * torch.sigmoid(x)).clamp(max=100), ["clamp("]),
        (lambda x: x * torch.sigmoid(x.detach()), ["-silu"]),
        (lambda x: x.clamp(min=1e-9), ["clamp("]),
        (lambda x: x.sigmoid().clamp(max=1 - 1e-7), ["clamp("]),
        (lambda x: x.sigmoid() + 1e-12, ["+"]),
    ],
)
def test_activations(function, parts):
    assert_has(imported(Net(lambda m, x: function(x))), *parts)


def centred(x, axis=-1):
    return x - x.mean(axis, keepdim=True)


def squares(x, axis=-1):
    return x.pow(2).mean(axis, keepdim=True)


@pytest.mark.parametrize(
    "function, parts",
    [
        (lambda m, x: m.w * (x * torch.rsqrt(squares(x) + 1e-5)) + m.b, ["rms_norm(", "-mean("]),
        (lambda m, x: m.w * x / ((x * x).sum(-1, keepdim=True) / WIDTH + 0.1).sqrt() + m.b, ["rms_norm("]),
        (lambda m, x: x * (squares(x) + 1e-6) ** -0.5 * (1 + m.w) + m.b, ["zero_centered=True"]),
        (lambda m, x: m.w * centred(x) / (x.var(-1, False, True) + 1e-5).sqrt() + m.b, ["layer_norm(", "-+"]),
        (lambda m, x: centred(x) * (squares(centred(x)) + 1e-3).rsqrt() * m.w + m.b, ["layer_norm(", "-+"]),
        (lambda m, x: m.w * centred(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt() + m.b, ["-layer_norm"]),
        (lambda m, x: m.w * centred(x) / (x.std(-1, False, True) + 0.1) + m.b, ["-layer_norm"]),
        (lambda m, x: m.w * x / (x.var(-1, False, True) + 1e-5).sqrt() + m.b, ["-_norm"]),
        (lambda m, x: x / x.norm(dim=-1, keepdim=True) * m.w + m.b, ["l2_norm(", "feature_scale("]),
    ],
)
def test_norms(function, parts):
    assert_has(imported(Net(function, w=(WIDTH,), b=(WIDTH,))), *parts)


def test_norms_of_channels():
    def layer_norm(m, x):
        return (
            m.w[:, None, None] * (centred(x, 1) / (squares(centred(x, 1), 1) + 1e-6).sqrt())
            + m.b[:, None, None]
        )

    def response_norm(m, x):
        x = x.permute(0, 2, 3, 1)
        norms = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
        return m.w * (x * (norms / (norms.mean(-1, keepdim=True) + 1e-6))) + m.b + x

    assert_has(imported(Net(layer_norm, w=(6,), b=(6,)), images), "layer_norm(", "-weight(")
    assert_has(imported(Net(response_norm, w=(1, 1, 1, 6), b=(1, 1, 1, 6)), images), "grn(", "-weight(")


def linears(bias=True, **shapes):
    return {name: nn.Linear(*shape, bias=bias) for name, shape in shapes.items()}


def test_products_with_weights():
    def folded(m, x):
        return torch.addmm(m.b, x.flatten(0, 1), m.w).view(*x.shape[:2], 5)

    for function in (lambda m, x: x @ m.w + m.b, folded, lambda m, x: F.linear(x, m.w.T, m.b)):
        assert_has(imported(Net(function, w=(WIDTH, 5), b=(5,))), "linear(", "-weight(", "-re")


def fused_gate(m, x):
    up, gate = m.a(x).chunk(2, -1)
    return m.c(up * F.gelu(gate, approximate="tanh"))


def test_feed_forward_blocks():
    two = {"a": (WIDTH, 10), "c": (10, WIDTH)}
    plain = Net(lambda m, x: m.c(F.dropout(m.a(x).relu(), 0.2, m.training)), **linears(**two))
    assert_has(imported(plain), "feed_forward(", 'activation="relu"', "dropout=0.2")
    gated = Net(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), **linears(False, **two, b=(WIDTH, 10)))
    assert_has(imported(gated), "swiglu(")
    assert_has(imported(Net(fused_gate, **linears(a=(WIDTH, 20), c=(10, WIDTH)))), "geglu(", "bias=True")


def test_a_block_whose_hidden_values_or_weights_have_another_use_stays_apart():
    parts = {"a": (WIDTH, 10), "c": (10, WIDTH)}
    read = Net(lambda m, x: (m.c(hidden := m.a(x).relu()), hidden), **linears(**parts))
    assert_has(imported(read), "-feed_forward")
    used_again = Net(lambda m, x: m.a(m.c(m.a(x).relu()).sin()), **linears(**parts))
    assert_has(imported(used_again), "-feed_forward")
    tied = Net(lambda m, x: (x @ m.w).relu() @ m.w.T, w=(WIDTH, 10))
    assert_has(imported(tied), "-feed_forward")


def test_folded_rows_are_unfolded():
    def forward(m, x):
        rows = x.flatten(0, 1)
        return (rows + m.c(m.a(rows).relu())).view_as(x)

    assert_has(
        imported(Net(forward, **linears(a=(WIDTH, 10), c=(10, WIDTH)))),
        "feed_forward(",
        "-rearrange",
        "-reshape",
    )


def heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def by_hand(change=lambda m, scores, *other: scores, kind=Net, **parts):
    """Attention in which a function changes the scaled scores."""

    def forward(m, x, *other):
        scores = heads(m.q(x)) @ heads(m.k(x)).transpose(-2, -1) / math.sqrt(HEAD)
        weights = F.dropout(change(m, scores, *other).softmax(-1), 0.1, m.training)
        return m.o(merged(weights @ heads(m.v(x))))

    return kind(forward, **linears(**dict.fromkeys("qkvo", (WIDTH, WIDTH))), **parts)


def behind(scores):
    positions = torch.arange(scores.shape[-1])
    return positions[:, None] - positions


def hiding(is_hidden, fill=-math.inf):
    return lambda m, scores: scores.masked_fill(is_hidden(behind(scores)), fill)


def alibi(m, scores):
    return scores - 2 ** (-8 * torch.arange(1, HEADS + 1) / HEADS)[:, None, None] * behind(scores).abs()


@pytest.mark.parametrize(
    "change, parts",
    [
        (lambda m, s: s, ["dropout=0.1", "-scale", "-causal"]),
        (lambda m, s: 2 * s - (2 * s).amax(-1, keepdim=True).detach(), ["scale=0.81"]),
        (lambda m, s: 3 * torch.tanh(s / 3), ["logit_softcap=3", "-scale"]),
        (hiding(lambda d: d < 0), ["causal=True", "-arange"]),
        (hiding(lambda d: d < 0, -1e4), ["causal=True", "-score_bias"]),
        (lambda m, s: s + torch.full(s.shape[-2:], -math.inf).triu(1), ["causal=True", "-score_bias"]),
        (lambda m, s: s.masked_fill(m.table[:, :, : s.size(2), : s.size(2)] == 0, -1e9), ["causal=True"]),
        (hiding(lambda d: (d < 0) | (d >= 9)), ["causal=True", "window_size=9"]),
        (hiding(lambda d: (d < 0) | (d > 100_000)), ["window_size=100001"]),
        (hiding(lambda d: d.abs() > 2), ["window_size=3", "-causal"]),
        (hiding(lambda d: d < -1), ["-causal", "-window"]),
        (hiding(lambda d: d > 0), ["-causal"]),
        (hiding(lambda d: (d < 0) | (d == 9)), ["-causal"]),
        (hiding(lambda d: (d < 0) & (d > -9)), ["-causal"]),
        (hiding(lambda d: d % 2 == 1), ["-causal"]),
        (lambda m, s: s - 5.0 * (behind(s) < 0), ["-causal", "score_bias="]),
        (alibi, ["alibi=True", "-score_bias"]),
        (lambda m, s: alibi(m, s * 2) / 2, ["-alibi"]),
    ],
)
def test_masks_by_position(change, parts):
    module = by_hand(change, table=torch.ones(16, 16).tril()[None, None])
    assert_has(imported(module), "attention(", "-softmax", *parts)


def test_a_prefix_that_sees_ahead_is_not_causal():
    def change(m, scores):
        return scores.masked_fill((behind(scores) < 0) & (torch.arange(scores.shape[-1]) >= 9), -math.inf)

    assert_has(imported(by_hand(change)), "-causal")


def test_padding_masks():
    def infinite(m, scores, keep):
        return scores.masked_fill(~(keep[:, None, None] & (behind(scores) >= 0)), -math.inf)

    assert_has(
        imported(by_hand(infinite, Pair), right_padded), "causal=True", "mask=", "-score_bias", "-arange"
    )


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min])
def test_a_query_without_keys_keeps_what_a_finite_fill_gives_it(fill):
    def change(m, scores, keep):
        return scores.masked_fill(behind(scores) < 0, fill).masked_fill(keep[:, None, None] == 0, fill)

    assert_has(imported(by_hand(change, Pair), padded), "attention(", "-causal")


def test_a_learned_bias_for_each_offset_on_a_grid():
    cells = torch.cartesian_prod(torch.arange(2), torch.arange(3))
    offsets = cells[:, None] - cells + torch.tensor([1, 2])
    for index, part in (
        (offsets[..., 0] * 5 + offsets[..., 1], ""),
        (offsets[..., 1] * 3 + offsets[..., 0], "-"),
    ):
        module = by_hand(
            lambda m, s: s + m.table[m.index.view(-1)].view(6, 6, -1).permute(2, 0, 1),
            table=(15, HEADS),
            index=index,
        )
        assert_has(imported(module, lambda batch, _: tokens(batch, 6)), f"{part}spatial_shape=(2, 3)")


def by_parts(m, x):
    q, k, v = m.qkv(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
    return m.o(merged(((q * 0.3) @ k.mT).softmax(-1) @ v))


def by_heads(m, x):
    q, k, v = m.qkv(x).unflatten(-1, (HEADS, 3 * HEAD)).transpose(1, 2).chunk(3, -1)
    return m.o(merged(F.scaled_dot_product_attention(q, k, v, is_causal=True)))


def by_einsum(m, x):
    v, q, k = (part.unflatten(-1, (HEADS, HEAD)) for part in m.qkv(x).split(WIDTH, -1))
    weights = torch.einsum("nqhd,nkhd->nhqk", q, k).softmax(3)
    return m.o(torch.einsum("nhql,nlhd->nqhd", weights, v).flatten(2))


def by_bmm(m, x):
    q, k, v = (heads(part).flatten(0, 1) for part in m.qkv(x).chunk(3, -1))
    return m.o(merged(torch.bmm(torch.bmm(q, k.mT).softmax(-1), v).unflatten(0, (-1, HEADS))))


def one_head(m, x):
    q, k, v = m.qkv(x).chunk(3, -1)
    return m.o((q @ k.mT * WIDTH**-0.5 + torch.full(x.shape[1:2] * 2, -math.inf).triu(1)).softmax(-1) @ v)


def transposed(m, x):
    q, k, v = (heads(part).mT for part in m.qkv(x).chunk(3, -1))
    return m.o(merged((v @ (q.mT @ k).softmax(-1).mT).mT))


def features_first(m, x):
    """The features of a head are not side by side in the projection."""
    q, k, v = m.qkv(x).unflatten(-1, (3, HEAD, HEADS)).permute(2, 0, 4, 1, 3)
    return m.o(merged(F.scaled_dot_product_attention(q, k, v)))


def with_weights(m, x):
    q, k, v = map(heads, m.qkv(x).chunk(3, -1))
    weights = (q @ k.mT).softmax(-1)
    return m.o(merged(weights @ v)), weights


def over_queries(m, x):
    q, k, v = map(heads, m.qkv(x).chunk(3, -1))
    return m.o(merged((q @ k.mT).softmax(-2) @ v))


@pytest.mark.parametrize(
    "function, parts",
    [
        *[
            (each, ["attention(", "-linear"])
            for each in (by_parts, by_heads, by_einsum, by_bmm, one_head, transposed)
        ],
        (features_first, ["scaled_dot_product(", "-attention("]),
        (with_weights, ["softmax("]),
        (over_queries, ["softmax("]),
    ],
)
def test_fused_projections(function, parts):
    assert_has(imported(Net(function, **linears(qkv=(WIDTH, 3 * WIDTH), o=(WIDTH, WIDTH)))), *parts)


@pytest.mark.parametrize(
    "repeat, part",
    [(lambda x: x.repeat_interleave(2, 1), "kv_heads=2"), (lambda x: x.repeat(1, 2, 1, 1), "-kv_heads")],
)
def test_repeated_heads_with_norms(repeat, part):
    def forward(m, x):
        q, k, v = map(heads, m.qkv(x).split([WIDTH, 12, 12], -1))
        return m.o(merged(F.scaled_dot_product_attention(m.a(q), repeat(m.b(k)), repeat(v))))

    parts = linears(qkv=(WIDTH, 2 * WIDTH), o=(WIDTH, WIDTH))
    assert_has(imported(Net(forward, **parts, a=nn.RMSNorm(HEAD), b=nn.RMSNorm(HEAD))), part)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights):
    def padding(m, x, keep):
        return m.a(x, x, x, key_padding_mask=~keep, need_weights=need_weights)[0]

    def crossing(m, x):
        memory = x[:, 1:].sin().transpose(0, 1)
        return m.a(x.transpose(0, 1), memory, memory, need_weights=need_weights)[0].transpose(0, 1)

    module = Pair(padding, a=nn.MultiheadAttention(WIDTH, HEADS, batch_first=True))
    assert_has(imported(module, right_padded), "attention(", "mask=", "-score_bias", "-rearrange", "-linear")
    assert_has(imported(Net(crossing, a=nn.MultiheadAttention(WIDTH, HEADS))), "cross_attention(", "-linear")


def test_transformer():
    def forward(m, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return m.t(x[:, 1:], x, tgt_mask=mask, tgt_is_causal=True)

    module = Net(forward, t=nn.Transformer(WIDTH, HEADS, 1, 1, 16, batch_first=True))
    assert_has(imported(module), "causal=True", "cross_attention(", "feed_forward(", "-linear", "-rearrange")


def test_swaps_for_a_sequence_first_layer_cancel():
    module = Net(lambda m, x: m.t(x.transpose(0, 1) * 2)[-1], t=nn.TransformerEncoderLayer(WIDTH, HEADS, 8))
    assert_has(imported(module), "attention(", "-rearrange", "-transpose")


def test_a_saved_bias_of_zeros_is_kept():
    module = by_hand(lambda m, scores: scores + m.saved[:, :, None][:, : scores.shape[2]].mT)
    module.register_buffer("saved", torch.zeros(HEADS, 16))
    assert_has(imported(module), "buffer(", "score_bias=")


def test_a_mask_of_floats_is_not_taken_for_hidden_keys():
    def change(m, scores, keep):
        return scores + torch.where(behind(scores) == 0, 0.0, (1 - keep[:, None, None]) * -1e4)

    def inputs(batch, length):
        x, keep = right_padded(batch, length)
        return x, keep.float()

    assert_has(imported(by_hand(change, Pair), inputs), "attention(", "-window_size")


def test_attention_that_is_called_twice_has_one_set_of_weights():
    assert_has(imported(Net(lambda m, x: m.a(m.a(x)), a=by_hand())), "attention", "-softmax")


def angles(positions, width=HEAD, theta=500.0):
    return positions[..., None] * theta ** (-torch.arange(0, width, 2) / width)


def halves(x, angle):
    first, second = x.chunk(2, -1)
    angle = torch.cat((angle, angle), -1)
    return x * angle.cos() + torch.cat((-second, first), -1) * angle.sin()


def neighbours(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)


def assigned(m, x, at):
    out, (cos, sin) = torch.zeros_like(x), (angles(at).cos(), angles(at).sin())
    out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    out[..., 1::2] = x[..., 1::2] * cos + x[..., 0::2] * sin
    return out


def paired(m, x, at):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = m.cos[: len(at)], m.sin[: len(at)]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(3)


def stored(m, x, at):
    """With the heads after the tokens."""
    cos, sin = (table[: len(at), None] for table in (m.cos, m.sin))
    return neighbours(x.transpose(1, 2), cos, sin).transpose(1, 2)


@pytest.mark.parametrize(
    "turn, parts",
    [
        (lambda m, x, at: halves(x, angles(at)), ["rope=True", "rope_theta=500", "-cos"]),
        (lambda m, x, at: halves(x, angles(at / 4)), ['rope_scaling="linear"', "rope_scale=4"]),
        (
            lambda m, x, at: torch.cat((halves(x[..., :4], angles(at, 4)), x[..., 4:]), -1),
            ["rope_dim=4", "rope=True"],
        ),
        *[(each, ["rope=True", "rope_interleaved=True"]) for each in (stored, assigned, paired)],
        (lambda m, x, at: halves(x, -angles(at)), ["-rope"]),
        (lambda m, x, at: halves(x, angles(at.clamp(max=8))), ["position_ids="]),
        (
            lambda m, x, at: halves(x, at[:, None] * torch.tensor([1.0, 0.3, 0.2])),
            ["rope_short_factor=", "-cos"],
        ),
        (lambda m, x, at: halves(x, at[:, None] * torch.tensor([1.0, 0.0, 0.2])), ["-rope"]),
    ],
)
def test_rotary_positions(turn, parts):
    def forward(m, x):
        q, k, v = map(heads, m.qkv(x).chunk(3, -1))
        at = torch.arange(x.shape[1])
        return m.o(merged(F.scaled_dot_product_attention(turn(m, q, at), turn(m, k, at), v)))

    table = angles(torch.arange(64))
    module = Net(
        forward, **linears(qkv=(WIDTH, 3 * WIDTH), o=(WIDTH, WIDTH)), cos=table.cos(), sin=table.sin()
    )
    assert_has(imported(module), *parts)


def sinusoids(theta):
    table = angles(torch.arange(300), WIDTH, theta)
    return torch.stack((table.sin(), table.cos()), -1).flatten(1)[None]


def test_position_tables():
    def learned(m, x):
        return torch.cat((m.cls.expand(len(x), -1, -1), x), 1) + m.table[:, : x.shape[1] + 1]

    def looked_up(start):
        return Net(
            lambda m, x: x + m.table(torch.arange(start, x.shape[1] + start)), table=nn.Embedding(20, WIDTH)
        )

    def fixed(table):
        return Net(lambda m, x: x + m.table[:, : x.shape[1]], table=table)

    assert_has(imported(Net(learned, cls=(1, 1, WIDTH), table=(1, 20, WIDTH))), "cls_token(", "pos_embed(")
    assert_has(imported(looked_up(0)), "pos_embed(")
    assert_has(imported(looked_up(2)), "-pos_embed(", "embedding(arange(2, T + 2), ")
    assert_has(imported(fixed(sinusoids(1e4))), "sinusoidal_positions(")
    assert_has(imported(fixed(sinusoids(1e4)[:, :12] * (torch.arange(12) < 11)[:, None])), "-sinusoidal")


def test_patches_only_where_they_must_divide_the_image():
    def forward(m, x):
        assert not m.is_strict or (x.shape[2] % 2 == 0 and x.shape[3] % 2 == 0)
        return m.conv(x).flatten(2).transpose(1, 2)

    strict, lenient = (Net(forward, conv=nn.Conv2d(6, 5, 2, 2), is_strict=each) for each in (True, False))
    assert_has(imported(strict, lambda batch, length: images(batch, 2 * length)), "patch_embed(")
    assert_has(imported(lenient, images), "-patch_embed(")


def test_squeeze_and_excitation():
    def linear(m, x):
        return x * m.b(m.a(F.adaptive_avg_pool2d(x, 1).flatten(1)).relu()).sigmoid()[
            ..., None, None
        ].expand_as(x)

    def convolved(m, x):
        return (F.hardsigmoid(m.b(F.silu(m.a(x.mean((2, 3), keepdim=True))))) * x).mean((2, 3))

    assert_has(imported(Net(linear, **linears(a=(6, 2), b=(2, 6))), images), "squeeze_excite(", "-linear")
    module = Net(convolved, a=nn.Conv2d(6, 2, 1), b=nn.Conv2d(2, 6, 1))
    assert_has(imported(module, images), 'gate="hardsigmoid"', "global_avg_pool(", "-conv(")


@pytest.mark.parametrize("is_larger_last, part", [(True, 'padding="same"'), (False, '-padding="same"')])
def test_same_padding(is_larger_last, part):
    def forward(m, x):
        totals = [max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in x.shape[:1:-1]]
        ends = [(total // 2, total - total // 2)[:: 1 if is_larger_last else -1] for total in totals]
        return m.conv(F.pad(x, ends[0] + ends[1]))

    assert_has(imported(Net(forward, conv=nn.Conv2d(6, 4, 3, 2)), images, length=10), part)


def test_steps_that_do_nothing():
    def forward(m, x):
        y = (x * 1 + 0).transpose(1, 2).unsqueeze(1).permute(0, 3, 1, 2).flatten(2)[:, :]
        return y.float().sin() / torch.sqrt(torch.tensor(4.0)) + y.sin()

    source = imported(Net(forward))
    assert_has(source, "-rearrange", "-sqrt", "-*", "-[:")
    assert source.count("sin(") == 1


def test_equal_slices_are_chunks():
    def gate(cut):
        return Net(lambda m, x: (y := m.a(x))[..., :cut].sum(-1, True) * y[..., cut:], a=nn.Linear(WIDTH, 8))

    assert_has(imported(gate(4)), "chunk(")
    assert_has(imported(gate(3)), "-chunk(")


def test_a_norm_of_pooled_channels_needs_no_permutes():
    def forward(m, x):
        return m.norm(x.mean((2, 3), keepdim=True).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).flatten(1)

    assert_has(imported(Net(forward, norm=nn.LayerNorm(6)), images), "global_avg_pool(", "-None", "-permute")


def test_random_chains_of_views():
    def chain(x, draw):
        for _ in range(6):
            axis = draw.randrange(x.ndim - 1)
            if draw.random() < 0.4:
                x = x.permute(draw.sample(range(x.ndim), x.ndim))
            elif draw.random() < 0.5 and x.ndim > 2:
                x = x.flatten(axis, axis + 1)
            else:
                x = x.unsqueeze(axis)
        return x

    def forward(m, x):
        return [chain(m.a(x).unflatten(2, (2, 2, 3)), Random(seed)) for seed in range(25)]

    assert_has(imported(Net(forward, a=nn.Linear(WIDTH, 12))), "rearrange(")


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 5e4}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}


def ids(batch, length):
    return (torch.randint(3, 50, (batch, length)),)


def language_model(kind, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SMALL, vocab_size=50, use_cache=False, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    "kind, settings, parts",
    [
        ("llama", {"rope_parameters": LLAMA3}, ['"llama3"', "swiglu(", "-cos"]),
        ("llama", {"rope_parameters": {"rope_type": "yarn", **STRETCHED}}, ['"yarn"', "-attention_factor"]),
        (
            "mixtral",
            {"num_key_value_heads": 1, "num_local_experts": 3, "sliding_window": 9},
            ["moe(", "window"],
        ),
        ("gpt2", {}, ["pos_embed(", "causal=True", '"gelu_tanh"']),
        ("bloom", {}, ["alibi=True"]),
    ],
)
def test_language_models(kind, settings, parts):
    assert_has(imported(language_model(kind, **settings), ids), "attention(", "-arange", *parts)


def test_buckets_of_distances():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=4, d_ff=8, num_layers=2, relative_attention_max_distance=40
    )
    assert_has(imported(transformers.T5EncoderModel(config), ids, 50), "max_distance=40", "-log(")


@pytest.mark.parametrize("was_bfloat16", [False, True])
def test_an_imported_llama_generates(was_bfloat16):
    original, (prompt,) = language_model("llama", num_key_value_heads=1).eval(), ids(2, 7)
    if was_bfloat16:  # This rounds the frequencies too.
        assert "rope=True" in netdsl.from_torch(original.bfloat16(), (prompt,)).source
        original.float()
    network = netdsl.from_torch(original, (prompt,))
    expected = original.generate(
        prompt, max_new_tokens=5, min_new_tokens=5, do_sample=False, eos_token_id=None
    )
    model = network.build(weights=original, generate=True, optimize=True).eval()
    assert torch.equal(model.generate(prompt, 5, temperature=0), expected)


def test_positions_that_are_counted_in_floats():
    assert_has(imported(language_model("opt", ffn_dim=8), ids), "causal=True", "-cumsum", "-mask")


@pytest.mark.parametrize(
    "rates, order, parts",
    [
        (1e4 ** -(torch.arange(4) / 4), 1, ["sinusoidal_embed(", "-max_period", "-roll"]),
        (torch.exp(torch.arange(4) * -math.log(1e4) / 3), -1, ["sinusoidal_embed(", "max_period", "roll("]),
        (torch.tensor([1.0, 0.5, 0.4, 0.1]), 1, ["-sinusoidal_embed("]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_time_steps(rates, order, parts, dtype):
    def forward(m, x):
        turned = x[:, None] * m.rates
        return torch.cat((turned.sin(), turned.cos())[::order], -1)

    assert_has(imported(Net(forward, rates=rates), lambda n, _: ((torch.rand(n) * 50).to(dtype),)), *parts)


@pytest.mark.parametrize(
    "function, parts",
    [
        (lambda x: torch.stack((x.sin(), x.cos()), -1), ["stack(", "axis=3", "-unsqueeze"]),
        (lambda x: torch.stack((x.sin(), x.cos(), x)).sum(0), ["sum(stack(", "-rearrange"]),
        (lambda x: torch.stack((x.sin(), x)).mean(0), ["mean(stack(", "-rearrange"]),
        (lambda x: torch.cat((x.unflatten(2, (2, -1)), x.sin().unflatten(2, (2, -1))), 2), ["-stack"]),
        (lambda x: x.amax(1, keepdim=True).squeeze(1), ["amax(", "-keepdim", "-squeeze"]),
        (lambda x: x * math.sqrt(5) + x.sin() / torch.tensor(7.0).sqrt(), ["* sqrt(5)", "/ sqrt(7)"]),
        (lambda x: torch.where(x > 0, x, 0.5) + torch.where(x > 1, 2.0, x), ["0.5)", "2.0, ", "-_value"]),
        (lambda x: x.unflatten(2, (4, 6)).transpose(1, 2), ['"b t (heads d) -> b heads t d", heads=4']),
    ],
)
def test_short_spellings(function, parts):
    assert_has(imported(Net(lambda m, x: function(x))), *parts)


@pytest.mark.parametrize("step, factor", [(1, 1), (2, 9)])
def test_a_table_of_distances_is_a_formula(step, factor):
    table = (torch.arange(0, 9, step)[:, None] - torch.arange(9)).abs() * factor
    module = Net(lambda m, x: x.sum() * m.bias[m.table], table=table, bias=(99,))
    assert_has(imported(module), "abs(", "-tensor(")


def test_a_fault_in_an_idiom_gives_a_right_file_and_is_logged(monkeypatch, fallbacks):
    monkeypatch.setattr("netdsl.importer.idioms.pointwise._agree", lambda *_: True)
    assert_has(imported(Net(lambda m, x: x * torch.sigmoid(3 * x))), "sigmoid(", "-gelu")
    assert "differs" in str(fallbacks.pop().exc_info[1])


def test_ids_that_are_gathered_from_zeros():
    def forward(m, x):
        return m.kinds(m.zeros.expand(len(x), -1).gather(1, x)) + x[..., None]

    module = Net(forward, kinds=nn.Embedding(2, 4), zeros=torch.zeros(1, 999, dtype=torch.int64))
    assert_has(imported(module, ids), "-gather")
