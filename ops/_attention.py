"""The arguments, shape rules and torch code that the attention operators and `transformer_block` share."""

from typing import NamedTuple

from netdsl import limits
from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Choice, Flag, Float, Int, Size, when
from netdsl.operators.axes import BATCH, AxisRole, Roles, linear_roles
from netdsl.operators.declaration import Memory, Weights, linear_weights
from netdsl.operators.lowering import Lowering, Port, new, reference, unless
from netdsl.operators.record import Args, Group
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import axes_of
from netdsl.shapes.dims import Dim, Shape, product

from ._leading import MaskArgs, solve_masks
from ._rotary import (
    RotaryArgs,
    grid_argument,
    partial_argument,
    present,
    require_rotation,
    solve_grid,
    solve_rotary,
    theta_argument,
)

MASK_PORTS = "mask?[*]:bool, score_bias?[*]"
MASKS = ("mask", "score_bias")
SELF_ATTENTION_PORTS = f"{MASK_PORTS}, position_ids?[*]:index"
ZERO_CENTERED = "zero_centered_rms_norm"
_RMS_NORMS = ("rms_norm", ZERO_CENTERED)

HEADS = Size.field(REQUIRED, "Number of heads.")
HEAD_DIM = Size.field(None, "Width of a head; by default `D / heads`.", sample=(6,))
BIAS = Flag.field(True, "False removes every bias.")
QK_NORM = Choice.field("none", "Normalises each head's queries and keys.", ("none", *_RMS_NORMS, "l2_norm"))
QK_EPS = Float.field(1e-6, "Epsilon of `qk_norm`.", above=0, needs=when(qk_norm=(*_RMS_NORMS, "l2_norm")))
DROPOUT = Float.field(0.0, "Dropout rate of the attention weights.", low=0, below=1, sample=(0.25,))
SCALE = Float.field(None, "Multiplies the scores; by default `1 / sqrt(head_dim)`.", above=0, sample=(1.0,))
SOFTCAP = Float.field(None, "Squashes scores to `cap * tanh(score / cap)`.", above=0, sample=(5.0,))
EQUALIZED = Flag.field(False, "Store N(0, 1) weights, and scale them by `1 / sqrt(fan_in)` on use.")
CAUSAL = Flag.field(False, "Hide later positions.")
WINDOW = Int.field(None, "See only positions less than this far away.", sample=(2,))

_ROPE = when(rope=True)


class HeadArgs(MaskArgs):
    heads = HEADS
    _ = KEYWORD_ONLY
    dropout = DROPOUT
    bias = BIAS
    qkv_bias = Flag.field(True, "Give the query, key and value projections a bias.")
    k_bias = Flag.field(None, "Overrides `qkv_bias` for the key projection.", sample=(False, True))
    out_bias = Flag.field(True, "Give the output projection a bias.")
    kv_heads = Size.field(None, "Number of key and value heads; by default `heads`.", sample=(1,))
    head_dim = HEAD_DIM
    qk_norm = QK_NORM
    scale = SCALE
    logit_softcap = SOFTCAP
    equalized = EQUALIZED
    projections: "Projections"


class PositionArgs(Args):
    _ = KEYWORD_ONLY
    causal = CAUSAL
    window_size = WINDOW
    rope = Flag.field(False, "Rotate queries and keys by their position.")
    rope_dim = partial_argument(_ROPE)
    rope_theta = theta_argument(_ROPE)
    rotary = Group(RotaryArgs, needs=_ROPE)
    alibi = Flag.field(False, "Lower each score in proportion to the distance (ALiBi).")
    relative_position_bias = Flag.field(False, "Learn a bias for each offset within `spatial_shape` (Swin).")
    spatial_shape = grid_argument(when(rope=True, relative_position_bias=True))


def _by_length(length: Dim, bound: int, within: Dim, beyond: Dim) -> Dim:
    """`within if length <= bound else beyond`, also for a free length. Reports print it in that form."""
    is_beyond = (length + limits.SIZE - bound - 1) // limits.SIZE
    return within + is_beyond * (beyond - within)


class Kernel(NamedTuple):
    """The step that scores the queries against the keys, and mixes the values."""

    batch: Dim
    heads: Dim
    kv_heads: Dim
    queries: Dim
    keys: Dim
    dtype: str
    dropout: float
    mask: Port | None = None
    score_bias: Port | None = None
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    cap: float | None = None
    position_bias: Lowering | None = None
    learns_position_bias: bool = False
    #: Whether other calls of the same module may pass a mask.
    may_be_masked: bool = False

    @property
    def is_masked(self) -> bool:
        return self.mask is not None or self.score_bias is not None

    def module(self) -> Lowering:
        """The smallest module that computes these scores."""
        extras = present(cap=self.cap, position_bias=self.position_bias)
        options = extras | {
            "causal": unless(self.causal, False),
            "scale": unless(self.scale, None),
            "dropout": unless(self.dropout, 0.0),
        }
        if self.window is not None:
            return new("impl/sliding_window.py:WindowedDotProduct", self.window, **options)
        masks_only_keys = self.score_bias is None and (self.mask is None or self.mask.rank == 2)
        if extras or self.may_be_masked or not masks_only_keys:
            return new("impl/dot_product.py:MaskedDotProduct", **options)
        return new("impl/dot_product.py:DotProduct", **options)

    def state_shapes(self, key_width: Dim, value_width: Dim) -> dict[str, Shape]:
        """A sliding window needs no keys from before it."""
        kept = _by_length(self.keys, self.window, self.keys, self.window) if self.window else self.keys
        leading = (self.batch, self.kv_heads, kept)
        return {"keys": (*leading, key_width), "values": (*leading, value_width)}

    def roles(self) -> Roles:
        has_heads = (
            self.score_bias is not None and self.score_bias.rank == 4 and self.score_bias.shape[1] != 1
        )
        return {"score_bias": AxisRole(1, "heads", self.heads)} if has_heads else {}

    def unsplit(self) -> Dim:
        """The elements of a mask that all heads share."""
        return 0 if self.score_bias or self.position_bias or self.window else self._bias_size(in_blocks=False)

    def _bias_size(self, in_blocks: bool) -> Dim:
        """The elements of the one tensor that masks and position schemes add to the scores."""
        ports = [port for port in (self.mask, self.score_bias) if port is not None]
        by_head = self.score_bias is not None or self.position_bias is not None
        if not (ports or by_head or self.window):
            return 0
        by_query = by_head or self.causal or self.window or any(port.rank > 2 for port in ports)
        examples = self.batch if in_blocks or any(port.shape[BATCH] != 1 for port in ports) else 1
        return product((examples, self.heads if by_head else 1, self.queries if by_query else 1, self.keys))

    def memory(self, key_width: Dim, value_width: Dim) -> Memory:
        """What mixing the values takes, beyond queries, keys, values and one result."""
        can_fuse, window = key_width == value_width, self.window or 0
        # A window cuts the sequence into blocks of queries, each with the span of keys that it sees.
        block = max(window, 32)
        span = block + (window - 1) * (1 if self.causal else 2)
        whole = self._mixing_memory(value_width, can_fuse, in_blocks=False)
        if not window:
            return whole

        def inputs(queries: Dim, keys: Dim) -> Dim:
            return self.batch * (
                self.heads * queries * key_width + self.kv_heads * keys * (key_width + value_width)
            )

        blocks = (self.queries + block - 1) // block
        rows, copies = blocks * block, inputs(blocks * block, blocks * span)
        mixing = self._replace(queries=rows, keys=span)._mixing_memory(value_width, can_fuse, in_blocks=True)
        # The blocks are copies, which are saved in place of the queries, keys and values.
        saved = mixing.saved + copies - inputs(self.queries, self.keys)
        if rows != self.queries:
            saved += product((self.batch, self.heads, rows, value_width))
        return Memory(
            saved=_by_length(self.queries, span, whole.saved, saved),
            scratch=_by_length(self.queries, span, whole.scratch, mixing.scratch + copies),
            scratch_bytes=_by_length(self.queries, span, whole.scratch_bytes, mixing.scratch_bytes),
        )

    def _mixing_memory(self, value_width: Dim, can_fuse: bool, in_blocks: bool) -> Memory:
        bias, rows = self._bias_size(in_blocks), product((self.batch, self.heads, self.queries))
        scores, result = rows * self.keys, rows * value_width
        scratch = 2 * bias + result if self.is_masked else bias
        distances: Dim = 0
        if self.position_bias and not (self.is_masked or in_blocks):
            # Position schemes work on int64 distances, before there is a result.
            scratch, distances = bias - result, 8 * self.queries * self.keys
            if self.causal:  # The bias before and after it is masked.
                scratch, distances = scratch + bias, self.queries * self.keys
        if self.cap is not None:
            # It scales a copy of the queries, and repeats the keys and values that heads share.
            copies = result * (1 if self.kv_heads == self.heads else 3)
            return Memory(saved=(4 if self.dropout else 2) * scores, scratch=scratch + 2 * scores + copies)
        # torch's fused CPU kernel has no dropout and no gradient for a bias. The other one works in float32.
        if can_fuse and not (self.dropout or self.score_bias is not None or self.learns_position_bias):
            saved = bias + rows + (result if self.is_masked else 0)
            return Memory(saved=saved, scratch=scratch, scratch_bytes=distances)
        saved = (3 if self.dropout else 1) * scores
        if self.dtype in ("float16", "bfloat16"):
            saved = 2 * saved + 3 * result
        if can_fuse:
            return Memory(saved=saved, scratch=scratch, scratch_bytes=distances)
        return Memory(saved=saved, scratch=scratch + 2 * scores, scratch_bytes=scores)

    def looks_only_back(self, time: Dim) -> bool | Advice:
        """For queries and keys that both run along the sequence."""
        if not self.causal:
            return Advice("pass `causal=True`", {"causal": True})
        if len(axes_of(self.mask, time)) > 1:
            return Advice("give `mask` one entry for each key, as `[B, T]`")
        if len(axes_of(self.score_bias, time)) == 1:
            return Advice("take `score_bias` from `relative_bias`")
        return True


class Projections(NamedTuple):
    """The linear layers into the heads and out of them, with the norms of the queries and keys."""

    heads: Dim
    kv_heads: Dim
    head_dim: Dim
    qv_bias: bool
    k_bias: bool
    out_bias: bool
    qk_norm: str
    eps: float
    equalized: bool = False

    def weights(self, width: Dim, context_width: Dim, prefix: str = "") -> Weights:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        weights = (
            linear_weights(f"{prefix}q_proj", width, queries, self.qv_bias)
            | linear_weights(f"{prefix}k_proj", context_width, keys, self.k_bias)
            | linear_weights(f"{prefix}v_proj", context_width, keys, self.qv_bias)
            | linear_weights(f"{prefix}o_proj", queries, width, self.out_bias)
        )
        if self.qk_norm in _RMS_NORMS:
            weights[f"{prefix}q_norm.weight"] = weights[f"{prefix}k_norm.weight"] = (self.head_dim,)
        return weights

    def roles(self, prefix: str = "") -> Roles:
        heads, kv_heads = AxisRole(0, "heads", self.heads), AxisRole(0, "kv_heads", self.kv_heads)
        return (
            linear_roles(f"{prefix}q_proj", heads, self.qv_bias)
            | linear_roles(f"{prefix}k_proj", kv_heads, self.k_bias)
            | linear_roles(f"{prefix}v_proj", kv_heads, self.qv_bias)
            | {f"{prefix}o_proj.weight": AxisRole(1, "heads", self.heads)}
        )

    def macs(self, kernel: Kernel, width: Dim, context_width: Dim) -> Dim:
        projected = self.heads * kernel.queries * width + self.kv_heads * kernel.keys * context_width
        return product(
            (2, kernel.batch, self.head_dim, projected + self.heads * kernel.queries * kernel.keys)
        )

    def memory(self, kernel: Kernel, x: Port, rotates: bool = False) -> Memory:
        """Of the whole layer."""
        q = product((kernel.batch, self.heads, kernel.queries, self.head_dim))
        k = product((kernel.batch, self.kv_heads, kernel.keys, self.head_dim))
        mixing = kernel.memory(self.head_dim, self.head_dim)
        saved = mixing.saved + (
            2 + {"none": 0, "l2_norm": 1, "rms_norm": 2, ZERO_CENTERED: 2}[self.qk_norm]
        ) * (q + k)
        scratch = mixing.scratch + 2 * (q + k)
        if mixing.scratch != 0:  # Then the peak is in the kernel, before the layer's result exists.
            scratch -= product(x.shape)
        elif rotates and q == k:
            scratch += k
        # After RoPE the heads lie apart, so merging them is a copy.
        merged = q if rotates else 0
        lean = saved - (q + 2 * k if self.qk_norm in _RMS_NORMS else 0)
        is_plain = not (
            kernel.dropout or kernel.score_bias or kernel.position_bias or kernel.window or kernel.cap
        )
        lean -= 2 * k if rotates and is_plain else 0
        return mixing._replace(
            keeps="factors",
            saved=saved + merged,
            scratch=scratch,
            for_weights=q if rotates or kernel.is_masked else 0,
            input_copies=3,
            optimized=lean,
            packed=lean - mixing.saved if is_plain else None,
            recipes="takes",
            unsplit=kernel.unsplit(),
        )

    def module(self, width: Dim, kernel: Kernel, **extras: object) -> Lowering:
        norm = None
        if self.qk_norm in _RMS_NORMS:
            norm = new(
                "impl/normalization.py:RMSNorm",
                self.head_dim,
                eps=self.eps,
                zero_centered=self.qk_norm == ZERO_CENTERED,
            )
        elif self.qk_norm == "l2_norm":
            norm = new("impl/attention.py:UnitLength", eps=self.eps)
        linear = reference("impl/dense.py:EqualizedLinear") if self.equalized else None
        return new(
            "impl/attention.py:Attention",
            width,
            self.heads,
            kernel.module(),
            kv_heads=None if self.kv_heads == self.heads else self.kv_heads,
            head_dim=None if self.head_dim * self.heads == width else self.head_dim,
            bias=self.qv_bias,
            k_bias=None if self.k_bias == self.qv_bias else self.k_bias,
            out_bias=None if self.out_bias == self.qv_bias else self.out_bias,
            **present(linear=linear, q_norm=norm, k_norm=norm, **extras),
        )


def masked_kernel(a: MaskArgs, heads: Dim, kv_heads: Dim, keys: Dim, dtype: str, dropout: float) -> Kernel:
    mask, bias = a.folded.get("mask"), a.folded.get("score_bias")
    return Kernel(
        a.rows, heads, kv_heads, a.T, keys, dtype, dropout, mask, bias, may_be_masked=a.for_any_input
    )


def head_kernel(a: HeadArgs, keys: Dim) -> Kernel:
    """Without the options of `PositionArgs`."""
    plain = masked_kernel(a, a.heads, a.projections.kv_heads, keys, a.x.dtype, a.dropout)
    return plain._replace(scale=a.scale, cap=a.logit_softcap)


def even_share(rules: Rules, width: Dim, heads: Dim) -> Dim:
    return rules.quotient(width, heads, "the width {0} does not divide into {1} heads", "heads")


def solve_heads(a: HeadArgs, rules: Rules, keys: Dim, eps: float) -> None:
    head_dim = a.head_dim or even_share(rules, a.D, a.heads)
    if a.kv_heads is not None:
        message = "{0} heads cannot share {1} key and value heads evenly"
        rules.multiple(a.heads, a.kv_heads, message, "kv_heads")
    solve_masks(a, rules, a.x.shape[:-2], a.heads, keys)
    k_bias = a.qkv_bias if a.k_bias is None else a.k_bias
    biases = a.bias and a.qkv_bias, a.bias and k_bias, a.bias and a.out_bias
    a.projections = Projections(
        a.heads, a.kv_heads or a.heads, head_dim, *biases, a.qk_norm, eps, a.equalized
    )


def solve_self_attention(a: HeadArgs, positions: PositionArgs, rules: Rules, eps: float) -> None:
    if positions.relative_position_bias and positions.spatial_shape is None:
        message = "`relative_position_bias` needs the grid of the tokens"
        rules.refuse(message, code="E_ARGUMENT", advice="pass it as `spatial_shape=(height, width)`")
    if positions.relative_position_bias and positions.alibi:
        message = "`alibi` and `relative_position_bias` are two kinds of position bias: choose one"
        rules.refuse(message, code="E_ARGUMENT", argument="alibi")
    solve_heads(a, rules, a.T, eps)
    solve_grid(positions.rotary, rules, positions.spatial_shape, a.T)
    require_rotation(positions.rotary, rules, positions.rope, "rope=True")
    if positions.relative_position_bias and (grid := positions.rotary.grid):
        positions.rotary.grid = tuple(
            rules.known(size, "the grid of `relative_position_bias`") for size in grid
        )
    if positions.rope:
        blamed = "heads" if a.head_dim is None else "head_dim"
        solve_rotary(positions.rotary, rules, a.T, a.projections.head_dim, blamed, positions.rope_dim)
