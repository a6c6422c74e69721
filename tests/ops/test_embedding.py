import math

import pytest
import torch
import torch.nn.functional as F

import netdsl
from tests.ops.attention_oracles import randn
from tests.support import assert_same, build, codes

X = "input x: [B, T, 6]\n"
IDS = torch.tensor([[3, 10, 0, 10], [9, 1, 1, 2]])


@pytest.mark.parametrize("ids", [IDS[0], IDS, IDS[None], IDS.int()])
def test_embedding_looks_rows_up(ids):
    dtype = str(ids.dtype).removeprefix("torch.")
    model = build(f"input: {dtype}{['B', *ids.shape[1:]]}\nembedding(11, 5)".replace("'", ""))
    ours, theirs = model(ids), F.one_hot(ids.long(), 11).double() @ model.n0.weight
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *[torch.autograd.grad(y.square().sum(), model.n0.weight) for y in (ours, theirs)]
    )


def test_tables_start_small():
    torch.manual_seed(0)
    model = netdsl.loads("input: int64[B, T]\nembedding(50, 2000)\npos_embed(50)\ncls_token()").build()
    assert [weight.std().item() for weight in model.parameters()] == pytest.approx([0.02] * 3, rel=0.1)


def test_pos_embed_adds_the_leading_rows():
    model = build(X + "pos_embed(7)")
    assert_same(model, lambda x: x + F.embedding(torch.arange(5), model.n0.weight), randn(2, 5, 6))


def test_pos_embed_bounds_the_length():
    net = netdsl.loads(X + "cls_token()\npos_embed(7)")
    assert "Requires: T <= 6" in str(net)
    with pytest.raises(ValueError, match="T <= 6"):
        net.build()(torch.zeros(1, 7, 6))


def test_cls_token_comes_first():
    model = build(X + "cls_token()")
    token = model.n0.weight.view(1, 6)
    assert_same(model, lambda x: torch.stack([torch.vstack((token, tokens)) for tokens in x]), randn(2, 5, 6))


@pytest.mark.parametrize(
    ("mode", "oracle"),
    [
        ("mean", lambda x: sum(x.unbind(1)) / 5),
        ("first", lambda x: x.select(1, 0)),
        ("last", lambda x: x.select(1, 4)),
        ("max", lambda x: x.max(1).values),
    ],
)
def test_pool_tokens(mode, oracle):
    assert_same(build(X + f'pool_tokens("{mode}")'), oracle, randn(2, 5, 6))


def test_gather_token_takes_the_first_largest_id():
    model = build(X + "input ids: int64[B, T]\ngather_token(x, ids)")
    assert_same(model, lambda x, ids: torch.stack((x[0, 1], x[1, 0])), randn(2, 4, 6), IDS)


def test_fourier_features_are_sines_then_cosines_of_saved_frequencies():
    model = build(X + "fourier_features(500, scale=3)")
    frequencies = model.state_dict()["n0.frequencies"]
    assert not list(model.parameters())
    assert frequencies.std().item() == pytest.approx(3, rel=0.1)

    def oracle(x):
        waves = torch.exp(2j * math.pi * torch.einsum("btd,df->btf", x, frequencies))
        return torch.cat((waves.imag, waves.real), dim=-1)

    assert_same(model, oracle, randn(2, 5, 6))


def waves(value, count, period):
    angles = [value / period ** (i / count) for i in range(count)]
    return torch.stack([wave(angle) for wave in (torch.sin, torch.cos) for angle in angles])


@pytest.mark.parametrize("width", ["12", "features=12", "dim=12"])
def test_sinusoidal_embed_encodes_each_number_in_turn(width):
    model = build(f"input: [B, 2]\nsinusoidal_embed({width}, max_period=50)")
    assert_same(
        model, lambda x: torch.stack([waves(v, 3, 50) for v in x.flatten()]).view(-1, 12), randn(3, 2)
    )


def test_integer_steps_are_not_rounded_to_the_models_half_precision():
    model = build("input: int64[B]\nsinusoidal_embed(8)", "float32").bfloat16()
    steps = torch.tensor([997, 999])
    expected = torch.stack([waves(step, 4, 10000) for step in steps.double()]).bfloat16()
    torch.testing.assert_close(model(steps), expected)


@pytest.mark.parametrize(("interleaved", "order"), [(True, [0, 3, 1, 4, 2, 5]), (False, [0, 1, 2, 3, 4, 5])])
def test_sinusoidal_positions(interleaved, order):
    model = build(X + f"sinusoidal_positions(interleaved={interleaved})")
    table = torch.stack([waves(t, 3, 10000)[order] for t in torch.arange(5.0).double()])
    assert_same(model, lambda x: x + table, randn(2, 5, 6))


def test_widths_are_inferred_backwards():
    layers = "embedding(11)\nsinusoidal_positions()\ncls_token()\npos_embed(9)\npool_tokens()"
    assert netdsl.loads(f"input: int64[B, T]\noutput: [B, 4]\n{layers}").parameter_count == (11 + 1 + 9) * 4
    assert build("input: [B, 2]\noutput: [B, 20]\nsinusoidal_embed()")(randn(3, 2)).shape == (3, 20)


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("input: [B, T]\nembedding(11, 5)", "E_DTYPE"),
        ("input: int64[B, T]\nembedding(11)", "E_AMBIGUOUS"),
        ("input: [B, 8, 6]\npos_embed(7)", "E_CONSTRAINT"),
        ("input: [B, T, 5]\nsinusoidal_positions()", "E_CONSTRAINT"),
        ("input: [B, 3]\nsinusoidal_embed(8)", "E_CONSTRAINT"),
        ("input: [B, 3]\nsinusoidal_embed(6, dim=6)", "E_ARGUMENT"),
        ("input: [B, 6]\npool_tokens()", "E_CONSTRAINT"),
        (X + "input ids: int64[B, S]\ngather_token(x, ids)", "E_CONSTRAINT"),
    ],
)
def test_refusals(source, code):
    assert codes(source) == [code]


@pytest.mark.parametrize("index", [0, 10, -2])
def test_the_padding_row_starts_at_zero_and_gets_no_gradient(index):
    model = netdsl.loads(f"input: int64[B, T]\nembedding(11, 3, padding_idx={index})").build()
    theirs = torch.nn.Embedding(11, 3, padding_idx=index)
    assert torch.equal(model.n0.weight == 0, theirs.weight == 0)
    for each in (model, theirs):
        each(IDS).sum().backward()
    torch.testing.assert_close(model.n0.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("index", [11, -12])
def test_the_padding_row_is_in_the_table(index):
    assert codes(f"input: int64[B, T]\nembedding(11, 3, padding_idx={index})") == ["E_CONSTRAINT"]


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("mean", lambda x: x.mean(0)),
        ("max", lambda x: x.amax(0)),
        ("first", lambda x: x[0]),
        ("last", lambda x: x[-1]),
    ],
)
def test_a_masked_row_is_pooled_as_it_would_be_alone(mode, pool):
    model = build(f'{X}input keep: bool[B, T]\npool_tokens(x, "{mode}", mask=keep)')
    keep = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 1], [0, 1, 1, 0], [0, 0, 0, 0]]).bool()
    x = randn(5, 4, 6).where(keep[..., None], torch.nan)

    def oracle(x, keep):
        return torch.stack(
            [pool(row[own]) if own.any() else x.new_zeros(6) for row, own in zip(x, keep, strict=True)]
        )

    for each in (model, torch.fx.symbolic_trace(model), netdsl.exported_program(model).module()):
        assert_same(each, oracle, x, keep)
    assert model(x[:0], keep[:0]).shape == (0, 6)
