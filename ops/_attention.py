"""The arguments, shape rules and torch code that the attention operators and `transformer_block` share."""

from netdsl.operators import (
    REQUIRED,
    Advice,
    Args,
    Choice,
    Dim,
    Flag,
    Float,
    Int,
    Lowering,
    Port,
    Rules,
    Shape,
    Size,
    Weights,
    linear_weights,
    new,
    product,
    reference,
    unless,
)
from netdsl.operators.declaration import Memory
from netdsl.operators.stepping import axes_of

from ._rotary import grid_argument, partial_argument, present, rotary_arguments, solve_grid, solve_rotary

MASK_PORTS = "mask?[*]:bool, score_bias?[*]"

HEADS = Size("heads", REQUIRED, "Number of heads.")
HEAD_DIM = Size("head_dim", None, "Width of a head; by default `D / heads`.", sample=(6,))
BIAS = Flag("bias", True, "False removes every bias.")
QK_NORM = Choice(
    "qk_norm", "none", "Normalises each head's queries and keys.", ("none", "rms_norm", "l2_norm")
)
QK_EPS = Float(
    "eps",
    1e-6,
    "Epsilon of `qk_norm`.",
    above=0,
    needs=('qk_norm="rms_norm" or "l2_norm"', lambda a: a.qk_norm != "none"),
)
DROPOUT = Float("dropout", 0.0, "Dropout rate of the attention weights.", low=0, below=1, sample=(0.25,))
SCALE = Float(
    "scale", None, "Multiplies the scores; by default `1 / sqrt(head_dim)`.", above=0, sample=(1.0,)
)
SOFTCAP = Float(
    "logit_softcap", None, "Squashes scores to `cap * tanh(score / cap)`.", above=0, sample=(5.0,)
)
EQUALIZED = Flag("equalized", False, "Store N(0, 1) weights, and scale them by `1 / sqrt(fan_in)` on use.")
CAUSAL = Flag("causal", False, "Hide later positions.")
WINDOW = Int("window_size", None, "See only positions less than this far away.", sample=(2,))

HEAD_OPTIONS = (
    DROPOUT,
    BIAS,
    Flag("qkv_bias", True, "Give the query, key and value projections a bias."),
    Flag("k_bias", None, "Overrides `qkv_bias` for the key projection.", sample=(False, True)),
    Flag("out_bias", True, "Give the output projection a bias."),
    Size("kv_heads", None, "Number of key and value heads; by default `heads`.", sample=(1,)),
    HEAD_DIM,
    QK_NORM,
    SCALE,
    SOFTCAP,
    EQUALIZED,
)
_ROPE = ("rope=True", lambda a: a.rope)
POSITION_OPTIONS = (
    CAUSAL,
    WINDOW,
    Flag("rope", False, "Rotate queries and keys by their position."),
    partial_argument(_ROPE),
    *rotary_arguments(_ROPE),
    Flag("alibi", False, "Lower each score in proportion to the distance (ALiBi)."),
    Flag("relative_position_bias", False, "Learn a bias for each offset within `spatial_shape` (Swin)."),
    grid_argument(("rope=True or relative_position_bias=True", lambda a: a.rope or a.relative_position_bias)),
)


def even_share(a: Args, rules: Rules) -> Dim:
    return rules.quotient(a.D, a.heads, "the width {0} does not divide into {1} heads", "heads")


def solve_heads(a: Args, rules: Rules) -> None:
    """Gives `a.head_dim` and `a.kv_heads` their values."""
    if a.head_dim is None:
        a.head_dim = even_share(a, rules)
    if a.kv_heads is None:
        a.kv_heads = a.heads
    else:
        rules.multiple(
            a.heads, a.kv_heads, "{0} heads cannot share {1} key and value heads evenly", "kv_heads"
        )


def solve_masks(a: Args, rules: Rules, keys: Dim) -> None:
    batch, queries = ("the batch is", a.B), ("the number of queries is", a.T)
    if a.mask is not None:
        rules.rank(a.mask, 2, 3)
        _fit_scores(rules, "mask", a.mask, [batch, queries][: a.mask.rank - 1], keys)
    if a.score_bias is not None:
        rules.rank(a.score_bias, 4, 3)
        heads = [("the number of heads is", a.heads)] if a.score_bias.rank == 4 else []
        _fit_scores(rules, "score_bias", a.score_bias, [batch, *heads, queries], keys)


def _fit_scores(rules: Rules, name: str, port: Port, leading: list[tuple[str, Dim]], keys: Dim) -> None:
    for axis, (what, size) in enumerate(leading):
        if port.shape[axis] != 1:  # A literal 1 stretches.
            rules.equal(port.shape[axis], size, f"axis {axis} of `{name}` is {{0}}, but {what} {{1}}")
    rules.equal(port.shape[-1], keys, f"the last axis of `{name}` is {{0}}, but the number of keys is {{1}}")


def solve_self_attention(a: Args, rules: Rules) -> None:
    if a.relative_position_bias and a.spatial_shape is None:
        message = "`relative_position_bias` needs the grid of the tokens"
        rules.refuse(message, code="E_ARGUMENT", advice="pass it as `spatial_shape=(height, width)`")
    if a.relative_position_bias and a.alibi:
        message = "`alibi` and `relative_position_bias` are two kinds of position bias: choose one"
        rules.refuse(message, code="E_ARGUMENT", argument="alibi")
    solve_heads(a, rules)
    solve_masks(a, rules, a.T)
    solve_grid(a, rules)
    if a.rope:
        solve_rotary(a, rules, a.head_dim, "head_dim" if rules.given("head_dim") else "heads")


def _biases(a: Args) -> tuple[bool, bool, bool]:
    """Whether the queries and values, the keys, and the output have a bias."""
    return (
        a.bias and a.qkv_bias,
        a.bias and (a.qkv_bias if a.k_bias is None else a.k_bias),
        a.bias and a.out_bias,
    )


def projection_weights(a: Args, width: Dim, context_width: Dim, prefix: str = "") -> Weights:
    qv_bias, k_bias, out_bias = _biases(a)
    weights = (
        linear_weights(f"{prefix}q_proj", width, a.heads * a.head_dim, qv_bias)
        | linear_weights(f"{prefix}k_proj", context_width, a.kv_heads * a.head_dim, k_bias)
        | linear_weights(f"{prefix}v_proj", context_width, a.kv_heads * a.head_dim, qv_bias)
        | linear_weights(f"{prefix}o_proj", a.heads * a.head_dim, width, out_bias)
    )
    if a.qk_norm == "rms_norm":
        weights |= {f"{prefix}q_norm.weight": (a.head_dim,), f"{prefix}k_norm.weight": (a.head_dim,)}
    return weights


def attention_macs(a: Args, keys: Dim, context_width: Dim) -> Dim:
    projections = a.heads * a.T * a.D + a.kv_heads * keys * context_width
    return product((2, a.B, a.head_dim, projections + a.heads * a.T * keys))


def cache_shapes(a: Args, keys: Dim, *widths: Dim) -> dict[str, Shape]:
    """A sliding window needs no keys from before it. While the length is free, all are counted."""
    if (window := getattr(a, "window_size", None)) and isinstance(keys, int):
        keys = min(keys, window)
    return {
        name: (a.B, a.kv_heads, keys, width) for name, width in zip(("keys", "values"), widths, strict=True)
    }


def _blocks(a: Args, queries: Dim) -> tuple[Dim, int] | None:
    """If a window cuts the sequence into blocks: their queries in all, and the keys that one of them sees."""
    if not (window := getattr(a, "window_size", None)):
        return None
    size = max(window, 32)
    span = size + (window - 1) * (1 if a.causal else 2)
    return (
        None if isinstance(queries, int) and queries <= span else ((queries + size - 1) // size * size, span)
    )


def _bias_size(a: Args, queries: Dim, keys: Dim, in_blocks: bool) -> Dim:
    """The elements of the one tensor that masks and position schemes add to the scores."""
    option, ports = vars(a).get, [port for port in (a.mask, a.score_bias) if port is not None]
    by_head = a.score_bias is not None or option("alibi") or option("relative_position_bias")
    if not (ports or by_head or option("window_size")):
        return 0
    by_query = by_head or option("causal") or option("window_size") or any(port.rank > 2 for port in ports)
    by_example = in_blocks or any(port.shape[0] != 1 for port in ports)
    return product((a.B if by_example else 1, a.heads if by_head else 1, queries if by_query else 1, keys))


def kernel_memory(a: Args, queries: Dim, keys: Dim, value_width: Dim, can_fuse: bool = True) -> Memory:
    """What mixing the values takes, beyond queries, keys, values and one result."""
    if (blocks := _blocks(a, queries)) is None:
        return _mixing_memory(a, queries, keys, value_width, can_fuse, in_blocks=False)
    rows, span = blocks
    key_width = getattr(a, "head_dim", None) or a.K
    copied_keys = rows // max(a.window_size, 32) * span

    def inputs(queries: Dim, keys: Dim) -> Dim:
        return product((a.B, a.heads * queries * key_width + a.kv_heads * keys * (key_width + value_width)))

    # The blocks are copies, which are saved in place of the queries, keys and values.
    mixing, copies = (
        _mixing_memory(a, rows, span, value_width, can_fuse, in_blocks=True),
        inputs(rows, copied_keys),
    )
    result = product((a.B, a.heads, rows, value_width))
    saved = mixing.saved + copies - inputs(queries, keys) + (0 if rows == queries else result)
    return mixing._replace(saved=saved, scratch=mixing.scratch + copies)


def _mixing_memory(
    a: Args, queries: Dim, keys: Dim, value_width: Dim, can_fuse: bool, in_blocks: bool
) -> Memory:
    option, bias = vars(a).get, _bias_size(a, queries, keys, in_blocks)
    scores, result = (product((a.B, a.heads, queries, size)) for size in (keys, value_width))
    is_masked = a.mask is not None or a.score_bias is not None
    # Position schemes work on int64 distances, before there is a result.
    has_distances = (option("alibi") or option("relative_position_bias")) and not (is_masked or in_blocks)
    distances = 8 * queries * keys if has_distances else 0
    scratch = 2 * bias + result if is_masked else bias - result if has_distances else bias
    if has_distances and a.causal:
        scratch, distances = scratch + bias, queries * keys  # The bias before and after it is masked.
    if option("logit_softcap") is not None:
        return Memory(saved=(4 if a.dropout else 2) * scores, scratch=scratch + 2 * scores)
    # torch's fused CPU kernel has no dropout and no gradient for a bias. The other one works in float32.
    if can_fuse and not (a.dropout or a.score_bias is not None or option("relative_position_bias")):
        saved = bias + is_masked * result + product((a.B, a.heads, queries))
        return Memory(saved=saved, scratch=scratch, scratch_bytes=distances)
    saved = (3 if a.dropout else 1) * scores
    if (option("x") or a.q).dtype in ("float16", "bfloat16"):
        saved = 2 * saved + 3 * result
    if can_fuse:
        return Memory(saved=saved, scratch=scratch, scratch_bytes=distances)
    return Memory(saved=saved, scratch=scratch + 2 * scores, scratch_bytes=scores)


def attention_memory(a: Args, queries: Dim, keys: Dim) -> Memory:
    q, k = product((a.B, a.heads, queries, a.head_dim)), product((a.B, a.kv_heads, keys, a.head_dim))
    mixing = kernel_memory(a, queries, keys, a.head_dim)
    saved = mixing.saved + (2 + {"none": 0, "l2_norm": 1, "rms_norm": 2}[a.qk_norm]) * (q + k)
    scratch = mixing.scratch + 2 * (q + k)
    rotates = getattr(a, "rope", False)
    if mixing.scratch != 0:  # Then the peak is in the kernel, before the layer's result exists.
        scratch -= product(a.x.shape)
    elif rotates and q == k:
        scratch += k
    # After RoPE the heads lie apart, so merging them is a copy.
    return mixing._replace(saved=saved + rotates * q, scratch=scratch)


def kernel(
    a: Args,
    *,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
    cap: float | None = None,
    window: int | None = None,
    position_bias: Lowering | None = None,
) -> Lowering:
    """The smallest module that computes these scores."""
    extras = present(cap=cap, position_bias=position_bias)
    options = extras | {
        "causal": unless(causal, False),
        "scale": unless(scale, None),
        "dropout": unless(a.dropout, 0.0),
        "grouped": unless(grouped, False),
    }
    if window is not None:
        return new("impl/sliding_window.py:WindowedDotProduct", window, **options)
    if extras or a.mask is not None or a.score_bias is not None:
        return new("impl/dot_product.py:MaskedDotProduct", **options)
    return new("impl/dot_product.py:DotProduct", **options)


def head_kernel(
    a: Args, causal: bool = False, window: int | None = None, position_bias: Lowering | None = None
) -> Lowering:
    return kernel(
        a,
        causal=causal,
        scale=a.scale,
        grouped=a.kv_heads != a.heads,
        cap=a.logit_softcap,
        window=window,
        position_bias=position_bias,
    )


def attention_module(a: Args, width: Dim, scores: Lowering, **extras: object) -> Lowering:
    qv_bias, k_bias, out_bias = _biases(a)
    norm = {
        "rms_norm": new("impl/normalization.py:RMSNorm", a.head_dim, eps=a.eps),
        "l2_norm": new("impl/attention.py:UnitLength", eps=a.eps),
    }.get(a.qk_norm)
    linear = reference("impl/dense.py:EqualizedLinear") if a.equalized else None
    return new(
        "impl/attention.py:Attention",
        width,
        a.heads,
        scores,
        kv_heads=None if a.kv_heads == a.heads else a.kv_heads,
        head_dim=None if a.head_dim * a.heads == width else a.head_dim,
        qkv_bias=qv_bias,
        k_bias=None if k_bias == qv_bias else k_bias,
        out_bias=out_bias,
        **present(linear=linear, q_norm=norm, k_norm=norm, **extras),
    )


def looks_only_back(a: Args, time: Dim) -> bool | Advice:
    """For attention whose queries and keys both run along the sequence."""
    if not a.causal:
        return Advice("pass `causal=True`", {"causal": True})
    if len(axes_of(a.mask, time)) > 1:
        return Advice("give `mask` one entry for each key, as `[B, T]`")
    if len(axes_of(a.score_bias, time)) == 1:
        return Advice("take `score_bias` from `relative_bias`")
    return True
