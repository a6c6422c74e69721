"""Programs that run and are wrong: each is flagged and has a fix, and its correct relatives are not."""

from pathlib import Path

import pytest
import torch

import netdsl
from netdsl.analysis import mistakes
from netdsl.diagnostics.diagnostic import apply_edits
from netdsl.operators.registry import Registry
from tests.support import build, codes, diagnostics

LABELS = "input x: [B, 9]\ninput y: int64[B]\n"
SOFT = "input x: [B, 9]\ninput y: [B, 4]\n"
TOKENS = "input x: [B, T, 24]\n"
TAGS = f"{TOKENS}input y: int64[B, T]\n"
PIXELS = "input x: [B, 5, H, W]\ninput y: int64[B, H, W]\n"
BOTH_WAYS = f"{TOKENS}h = gru(7, bidirectional=True)\n"
HALF = f"dtype: float16\n{TOKENS}"
BCE = "binary_cross_entropy_with_logits"
#: By code: the declarations, the mistake, and what its first fix makes of it.
MISTAKES = {
    "W_LOGITS": [
        (LABELS, "cross_entropy(softmax(linear(x, 4)), y)", "cross_entropy(linear(x, 4), y)"),
        (LABELS, "linear(4)\nrelu()\ncross_entropy(dropout(), y)", "linear(4)\ncross_entropy(dropout(), y)"),
        (LABELS, "p = leaky_relu()\ncross_entropy(p, y)", "p = identity()\ncross_entropy(p, y)"),
        (LABELS, "cross_entropy(tanh(x + x)[:, 1:], y)", "cross_entropy((x + x)[:, 1:], y)"),
        (
            LABELS,
            "def head(h):\n    return sigmoid(h)\ncross_entropy(flatten(reshape(head(x), 3, 3)), y)",
            "def head(h):\n    return h\ncross_entropy(flatten(reshape(head(x), 3, 3)), y)",
        ),
        (
            f"{LABELS}output p\noutput loss\n",
            "p = softmax(x)\nloss = cross_entropy(p, y)",
            "p = softmax(x)\nloss = cross_entropy(log(p), y)",
        ),
        (
            PIXELS,
            "cross_entropy(interpolate(softmax(x, 1), (H, W)), y)",
            "cross_entropy(interpolate(x, (H, W)), y)",
        ),
        (
            TOKENS,
            'softmax(rearrange(softmax(x), "b t c -> (b t) c"))',
            'softmax(rearrange(x, "b t c -> (b t) c"))',
        ),
        (PIXELS, "cross_entropy(log_softmax(x), y)", "cross_entropy(x, y)"),
        (SOFT, f"{BCE}(sigmoid(linear(x, 4)), y)", f"{BCE}(linear(x, 4), y)"),
        (SOFT, f"{BCE}(log_softmax(linear(x, 4)), y)", f"{BCE}(linear(x, 4), y)"),
        (TOKENS, "softmax(linear(6))\nlog_softmax()", "linear(6)\nlog_softmax()"),
        (TOKENS, "softmax(sigmoid(x))", "softmax(x)"),
        (TOKENS, "softmax(relu(linear(4)))", "softmax(linear(4))"),
        (TOKENS, "relu(x)\nsigmoid()", "identity(x)\nsigmoid()"),
    ],
    "W_PROBABILITIES": [
        (LABELS, "nll_loss(linear(x, 4), y)", "nll_loss(log_softmax(linear(x, 4)), y)"),
        (LABELS, "nll_loss(softmax(x), y)", "nll_loss(log_softmax(x), y)"),
        (LABELS, "nll_loss(softmax(x)[:, 1:], y)", "nll_loss(log(softmax(x)[:, 1:]), y)"),
        (PIXELS, "nll_loss(log_softmax(x), y)", "nll_loss(log_softmax(x, 1), y)"),
        (SOFT, "kl_div(linear(x, 4) / 2, y)", "kl_div(log_softmax(linear(x, 4) / 2), y)"),
        (SOFT, "kl_div(y, log_softmax(linear(x, 4)))", "kl_div(y, softmax(linear(x, 4)))"),
        (SOFT, "cross_entropy(y, linear(x, 4))", "cross_entropy(y, softmax(linear(x, 4)))"),
        (
            f"{TAGS}input n: int64[B]\n",
            "ctc_loss(linear(x, 4), y, n, n)",
            "ctc_loss(log_softmax(linear(x, 4)), y, n, n)",
        ),
    ],
    "W_SINGLE": [
        (TOKENS, "softmax(linear(1))", "softmax(linear(1), dim=1)"),
        ("input: [B, 5]\noutput: [B, 1]\n", "softmax(linear())", "sigmoid(linear())"),
        (TOKENS, "log_softmax(x[:, :1], 1)", "log_softmax(x[:, :1], 2)"),
        (TOKENS, "linear(1)\nlayer_norm()\n", "linear(1)\n"),
        (TOKENS, "rms_norm(linear(1))", "linear(1)"),
        (TOKENS, "l2_norm(linear(1))", "l2_norm(linear(1), dim=1)"),
        ("input: [B, 6, 1, 1]\n", "group_norm(6)", "group_norm(1)"),
    ],
    "W_RESHAPE": [
        (TOKENS, "heads = 4\nreshape(heads, T, -1)", "heads = 4\ntranspose(reshape(T, heads, -1), 1, 2)"),
        (TOKENS, "reshape(x, 24, T)", "transpose(x, 1, 2)"),
        ("input: [B, 4, T, 6]\n", "reshape(T, 24)", "transpose(1, 2)\nreshape(T, 24)"),
        ("input: [B, 4, 10, 6]\n", "reshape(x, 10, 24)", "reshape(transpose(x, 1, 2), 10, 24)"),
        ("input: [B, 16, 64]\n", "reshape(4, 16, 16)", "transpose(reshape(16, 4, 16), 1, 2)"),
        ("input: [B, 5, H, W]\n", "reshape(H * W, 5)", "transpose(reshape(5, H * W), 1, 2)"),
        ("input: [B, 49, 32]\n", "reshape(x, 32, 7, 7)", "reshape(transpose(x, 1, 2), 32, 7, 7)"),
        ("input: [B, 3, 8, 8]\n", "reshape(8, 8, 3)", "permute(2, 3, 1)"),
        ("input: [B, 3, H, W]\n", "reshape(H, W, 3)", "permute(2, 3, 1)"),
    ],
    "W_LAST_STEP": [
        (BOTH_WAYS, 'pool_tokens("last")', 'pool_tokens("mean")'),
        (BOTH_WAYS, "linear(h[:, -1], 2)", 'linear(pool_tokens(h, "mean"), 2)'),
        (BOTH_WAYS, "z = h[:, T - 1 :, :]", "z = mean(h, 1, keepdim=True)"),
        (
            BOTH_WAYS,
            "z = relu(linear(dropout(), 3))[:, -1]",
            'z = pool_tokens(relu(linear(dropout(), 3)), "mean")',
        ),
    ],
    "W_FLOAT16": [
        (HALF, "softmax(x + -1e9)", "softmax(x + -1e4)"),
        (HALF, "z = (1 - x) * -100000", "z = (1 - x) * -1e4"),
        (HALF, "z = x / (abs(x) + 1e-12)", "z = x / (abs(x) + 1e-4)"),
        (HALF, "z = x / 1e-6", "z = x / 1e-4"),
        (HALF, "log(clamp(min=1e-9))", "log(clamp(min=1e-4))"),
        (HALF, "scale(1e6)", "scale(1e4)"),
        (TOKENS, 'z = cast("float16") - 1e9', 'z = cast("float16") - 1e4'),
    ],
    "W_MASK": [
        (
            f"{TOKENS}input is_pad: bool[B, T]\n",
            "attention(x, 3, mask=is_pad)",
            "attention(x, 3, mask=~is_pad)",
        ),
    ],
    "E_ARGUMENT": [
        (HALF, "masked_fill(x, x > 0, -1e9)", "masked_fill(x, x > 0, -1e4)"),
        (HALF, "where(x > 0, x, -1e9)", "where(x > 0, x, -1e4)"),
        (HALF, "clamp(-1e9, 1e9)", "clamp(-1e4, 1e4)"),
        (HALF, "z = x[..., :2] + tensor([0, -1e9])", "z = x[..., :2] + tensor([0, -1e4])"),
        (TAGS, "attention(x, 3, key_padding_mask=y == 0)", "attention(x, 3, mask=~(y == 0))"),
        (TAGS, "attention(x, 3, key_padding_mask=y)", "attention(x, 3, mask=(y == 0))"),
        (
            f"{TOKENS}input keep: bool[B, T]\n",
            "transformer_block(x, 3, src_key_padding_mask=~keep)",
            "transformer_block(x, 3, mask=keep)",
        ),
        (f"{TOKENS}input m: bool[B, T, T]\n", "attention(x, 3, attn_mask=m)", "attention(x, 3, mask=~m)"),
        (f"{TOKENS}input m: [B, T, T]\n", "attention(x, 3, attn_mask=m)", "attention(x, 3, score_bias=m)"),
    ],
}
CASES = [pytest.param(code, *case, id=case[1]) for code, cases in MISTAKES.items() for case in cases]


@pytest.mark.parametrize(("code", "head", "wrong", "right"), CASES)
def test_a_mistake_is_flagged_and_mended(code, head, wrong, right):
    (found,) = diagnostics(head + wrong)
    assert found.code == code
    assert apply_edits(head + wrong, found.fixes[0].edits) == head + right
    assert not codes(head + right)
    if found.severity == "warning":
        lines = (head + wrong).split("\n")
        lines[found.line - 1] += f"  # allow: {code}"
        assert not codes("\n".join(lines))


@pytest.mark.parametrize(
    "source",
    [
        f"{LABELS}cross_entropy(log_softmax(linear(x, 4)), y)",
        f"{LABELS}cross_entropy(30 * tanh(linear(x, 4) / 30), y)",
        f"{LABELS}cross_entropy(linear(relu(x), 4), y)",
        f"{LABELS}nll_loss(log(softmax(linear(x, 4))), y)",
        f"{LABELS}nll_loss(x, y)",
        f"{TAGS}nll_loss(transpose(log_softmax(linear(x, 4)), 1, 2), y)",
        "input x: [B, 3, H, W]\ninput y: int64[B]\ncross_entropy(global_avg_pool(relu(conv(x, 4, 1))), y)",
        f"{SOFT}kl_div(log_softmax(y), log_softmax(linear(x, 4)), log_target=True)",
        f"{TOKENS}softmax(log_softmax())",
        f"{TOKENS}softmax(leaky_relu(linear(4)))",
        f"{TOKENS}softmax(tanh(linear(1)), 1)",
        f"{TOKENS}softmax(softmax(x, 1), 2)",
        f"{TOKENS}reshape(T, 4, 6)",
        f"{TOKENS}reshape(4 * T, 6)",
        f"{TOKENS}reshape(T // 2, 48)",
        f"{TOKENS}reshape(1, T, 24)",
        "input: [B, 8, 64]\nreshape(2, 4, 8, 8)",
        "input: [B, 256, 6, 6]\nreshape(-1, 8)",
        "input: [B, H, W, 7]\nreshape(H // 7, 7, W // 7, 7, 7)",
        f'{TOKENS}gru(7)\npool_tokens("last")',
        f'{BOTH_WAYS}gru(3)\npool_tokens("last")',
        f'{BOTH_WAYS}attention(2)\npool_tokens("last")',
        f"{BOTH_WAYS}z = h[:, -1, :7]",
        f"{BOTH_WAYS}z = h[..., :7][:, -1]",
        f"{BOTH_WAYS}concat(h[:, -1], h[:, 0], axis=-1)",
        f"{HALF}layer_norm(x / 1e5 + 1e-6, eps=1e-12)",
        f'{HALF}z = cast("float32") + -1e9',
        f"dtype: bfloat16\n{TOKENS}z = x + -1e9",
        f"{TOKENS}input is_pad: bool[B, T]\nmasked_fill(x, is_pad[..., None], 0)",
    ],
)
def test_a_correct_program_is_left_alone(source):
    assert not codes(source)


def test_no_example_warns():
    for operator in Registry().operators():
        for example in operator.examples:
            assert not codes(example), example
    for path in Path(__file__).parents[2].glob("examples/*.net"):
        assert not netdsl.load(path).diagnostics, path


def test_a_block_that_is_also_used_rightly_is_not_edited():
    source = f"{LABELS}def head(h):\n    return relu(h)\ncross_entropy(head(linear(head(x), 4)), y)"
    (warning,) = diagnostics(source)
    assert (warning.line, warning.related[0].span.line) == (5, 4)
    assert warning.fixes and not warning.fixes[0].edits


def test_a_fix_that_would_break_the_program_has_no_edits():
    (warning,) = diagnostics(f"{BOTH_WAYS}squeeze(h[:, None, -1], 1)")
    assert not warning.fixes[0].edits


def test_an_input_that_a_star_hides_is_not_edited_away():
    (warning,) = diagnostics(f"{TOKENS}h = relu(x)\nreshape(x, *(24, T)) + transpose(h, 1, 2)")
    assert not warning.fixes[0].edits


def test_each_line_is_warned_of_and_allowed_by_itself():
    source = f"{TOKENS}h = linear(1)\na = softmax(h)  # allow: W_SINGLE\nb = softmax(h)\nz = a + b"
    assert [found.line for found in diagnostics(source)] == [4]


def test_one_class_is_no_classifier():
    assert codes(f"{LABELS}cross_entropy(linear(x, 1), y)") == ["W_SINGLE"]


def test_trying_a_single_token_is_no_mistake():
    assert not codes(f"{TOKENS}softmax(x, 1)", dims={"T": 1})


def test_the_mended_reshape_splits_heads_as_torch_does():
    source = f"{TOKENS}reshape(4, T, 6)"
    model, x = (
        build(apply_edits(source, diagnostics(source)[0].fixes[0].edits)),
        torch.randn(2, 5, 24).double(),
    )
    assert torch.equal(model(x), torch.stack(x.chunk(4, -1), 1))


def test_the_mended_mask_hides_what_torchs_does():
    source = f"{TOKENS}input pad: bool[B, T]\nattention(x, 3, key_padding_mask=pad)"
    (fix,) = diagnostics(source)[0].fixes
    assert "mask=~pad" in fix.text
    model, x = build(apply_edits(source, fix.edits)), torch.randn(1, 5, 24).double()
    pad = torch.arange(5)[None] >= 3
    torch.testing.assert_close(model(x, pad)[:, :3], model(x[:, :3], pad[:, :3]))


def test_values_are_not_followed_where_nothing_could_be_found(monkeypatch):
    monkeypatch.setattr(mistakes, "_Flow", None)
    assert not codes(f"{TAGS}transformer_block(x, 2)\ncross_entropy(linear(5)[:, :-1], y[:, 1:])")
