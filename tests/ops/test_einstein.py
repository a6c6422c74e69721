import einops
import pytest
import torch

import netdsl
from tests.support import assert_same, build, codes


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("b c h w -> b (h w) c", {}),
        ("b c h w -> b w c h", {}),
        ("b c h w -> b c h w", {"c": 4}),
        ("b c h w -> b (c h) w", {}),
        ("b c (h p) (w q) -> b (h w) (p q c)", {"p": 2, "q": 5}),
        ("b (g c) h w -> b (c g) h w", {"g": 2}),
        ("b (g c) h w -> b g c h w", {"g": 2, "c": 2}),
        ("b c ... -> b ... c", {}),
        ("b c ... -> b (...) c", {}),
        ("... h w -> ... w 1 h ()", {}),
        ("batch c h w ... -> batch h ... (w c)", {}),
    ],
)
def test_rearrange_matches_einops(pattern, sizes):
    keywords = "".join(f", {name}={size}" for name, size in sizes.items())
    model = build(f'input: [B, 4, H, 10]\nrearrange("{pattern}"{keywords})')
    x = torch.randn(2, 4, 6, 10, dtype=torch.float64)
    assert_same(model, lambda x: einops.rearrange(x, pattern, **sizes), x)


def test_rearrange_removes_an_axis_of_one():
    model = build('input: [B, 1, 3]\nrearrange("b 1 d -> b d")')
    assert_same(model, lambda x: x[:, 0], torch.randn(2, 1, 3, dtype=torch.float64))


def test_rearrange_infers_sizes_backwards():
    source = 'input: [B, 3]\noutput: [B, 5, 2]\nlinear()\nrearrange("b (i j) -> b j i")'
    assert build(source).n0.out_features == 10


def test_rearrange_requires_free_sizes_to_divide():
    source = 'input: [B, T, 3]\nrearrange("b (n w) d -> b n w d", w=4)'
    assert "Requires: T % 4 == 0" in str(netdsl.loads(source))


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [("b c h w -> b h w c", []), ("b c h w -> b h c w", ["E_CONSTRAINT"]), ("b c h w -> b (h c) w 1", [])],
)
def test_features_follow_their_name(pattern, wanted):
    assert codes(f'input: [B, 3, 4, 5]\nrearrange("{pattern}")\nlinear(2)') == wanted


@pytest.mark.parametrize(
    ("pattern", "shapes"),
    [
        ("b i d, b j d -> b i j", [(3, 5), (4, 5)]),
        ("batch time tap, batch tap -> batch time", [(3, 5), (5,)]),
        ("b i, b j -> b j i", [(3,), (4,)]),
        ("b i i -> b", [(3, 3)]),
        ("... i d, ... j d -> ... i j", [(2, 3, 5), (2, 4, 5)]),
        ("b i, b i j, b j k -> b k", [(3,), (3, 4), (4, 5)]),
        ("b i, b i, b i -> b", [(3,), (3,), (3,)]),
    ],
)
def test_einsum_matches_einops(pattern, shapes):
    names = [f"x{index}" for index in range(len(shapes))]
    inputs = [
        f"input {name}: [B, {', '.join(map(str, shape))}]" for name, shape in zip(names, shapes, strict=True)
    ]
    model = build("\n".join([*inputs, f'einsum("{pattern}", {", ".join(names)})']))
    tensors = [torch.randn(2, *shape, dtype=torch.float64) for shape in shapes]
    assert_same(model, lambda *xs: einops.einsum(*xs, pattern), *tensors)


def test_einsum_takes_letters_and_infers_backwards():
    model = build('input: [B, T, 3]\neinsum("btd, bsd -> bts", linear(5), linear())')
    assert_same(model, lambda x: model.n0(x) @ model.n1(x).mT, torch.randn(2, 4, 3, dtype=torch.float64))


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        ('rearrange("b t d")', "E_ARGUMENT"),
        ('rearrange("b ((t) d) -> b t d")', "E_ARGUMENT"),
        ('rearrange("b t d -> b t")', "E_ARGUMENT"),
        ('rearrange("b t t -> b t t")', "E_ARGUMENT"),
        ('rearrange("b t (d 2) -> b t d 2")', "E_ARGUMENT"),
        ('rearrange("b (...) -> b ...")', "E_ARGUMENT"),
        ('rearrange("b t d -> b d t", h=2)', "E_ARGUMENT"),
        ('rearrange("b t (h d) -> b h t d", h=0)', "E_ARGUMENT"),
        ('rearrange("->")', "E_CONSTRAINT"),
        ('rearrange("b t -> b t")', "E_CONSTRAINT"),
        ('rearrange("b 1 d -> b d")', "E_CONSTRAINT"),
        ('rearrange("b t (h d) -> b h t d", h=3)', "E_CONSTRAINT"),
        ('rearrange("b t (h d) -> b h t d")', "E_AMBIGUOUS"),
        ('einsum("btd,bsd", x, x)', "E_ARGUMENT"),
        ('einsum("btd,bsd->bts", x)', "E_ARGUMENT"),
        ('einsum("btd->btt", x)', "E_ARGUMENT"),
        ('einsum("btd->bz", x)', "E_ARGUMENT"),
        ('einsum("btd,bdt->b", x, x)', "E_CONSTRAINT"),
        ('einsum("...d,...d->...", x, flatten())', "E_CONSTRAINT"),
    ],
)
def test_refusals(layer, code):
    assert set(codes(f"input: [B, 3, 4]\n{layer}")) == {code}


def test_matrices_whose_last_axis_counts_them_are_copied_at_once():
    model = build('input x: [B, 9, 40]\ninput w: [9, 8, 40]\neinsum(x, w, "b i n, i o n -> b o n")')
    x, w = torch.randn(8, 9, 40).double(), torch.randn(9, 8, 40).double()
    assert_same(model, lambda x, w: (x[:, :, None] * w).sum(1), x, w)
    with torch.profiler.profile() as profile:
        model(x, w)
    assert sum(event.count for event in profile.key_averages() if event.key == "aten::copy_") < 10
