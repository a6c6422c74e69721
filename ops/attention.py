"""Attention, with and without projections."""

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Flag, Float, Size
from netdsl.operators.axes import Roles
from netdsl.operators.declaration import Memory, Weights, linear_weights
from netdsl.operators.lowering import Lowering, Port, new
from netdsl.operators.positions import Keys
from netdsl.operators.record import Group
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import given_cache
from netdsl.shapes.dims import Dim, Shape, evaluate, product

from ._attention import (
    BIAS,
    CAUSAL,
    DROPOUT,
    HEAD_DIM,
    HEADS,
    MASK_PORTS,
    MASKS,
    QK_EPS,
    QK_NORM,
    SCALE,
    SELF_ATTENTION_PORTS,
    SOFTCAP,
    WINDOW,
    HeadArgs,
    Kernel,
    PositionArgs,
    Projections,
    even_share,
    head_kernel,
    masked_kernel,
    solve_heads,
    solve_self_attention,
)
from ._base import BuiltIn, TokenArgs
from ._leading import Attending, MaskArgs, solve_masks
from ._rotary import (
    RotaryArgs,
    free_grid_positions,
    grid_argument,
    present,
    require_rotation,
    rotary,
    solve_grid,
    solve_rotary,
    theta_argument,
    yarn_magnitude,
)


def _grid_inputs(a: RotaryArgs) -> dict[str, Lowering]:
    return {"position_ids": positions} if (positions := free_grid_positions(a)) else {}


class AttentionArgs(HeadArgs):
    _ = KEYWORD_ONLY
    eps = QK_EPS
    positions = Group(PositionArgs)


class Attention(Attending[AttentionArgs]):
    """Multi-head self-attention.

    `out = o_proj(softmax(q @ k.T * scale + biases) @ v)` for each head, with `q`, `k` and `v` from `q_proj`,
    `k_proj` and `v_proj`. `qk_norm` comes before RoPE, and `logit_softcap` before the biases. After
    `qk_norm="l2_norm"` the products are cosines, which usually want a larger `scale`. The gains of
    `qk_norm="zero_centered_rms_norm"` are `1 + weight`, as in Gemma 3.

    `mask` is a bool `[B, S]` or `[B, T, S]` in which True keeps a key. `score_bias` is `[B, heads, T, S]` or
    `[B, T, S]`. In both, any axis but the last may be 1. A query that sees no key mixes to zeros. If all
    its keys have the same bias of -1e9 or less, it mixes them evenly, as after `masked_fill`.

    Any number of axes may stand in place of `B`, in the input and in both of those. Without a batch, those
    broadcast from the right: `mask` against `[B, T, S]`, and `score_bias` against `[B, heads, T, S]`.

    RoPE turns by `position_ids`, ints `[B, T]`, in place of 0, 1, 2, ... They change nothing else: `causal`,
    windows and ALiBi go by the order of the tokens. With `spatial_shape`, RoPE gives each axis of the grid an
    equal share of the feature pairs. That grid may be free, as in `(H // 16, W // 16)`.

    Parameters: `2 * D * (heads + kv_heads) * head_dim`, plus the biases, `2 * head_dim` for an RMS
    `qk_norm`, and `(2h - 1) * (2w - 1) * heads` for `relative_position_bias`.
    """

    identity = "attention@1"
    ports = f"x[B, T, D], {SELF_ATTENTION_PORTS} -> out[B, T, D]"
    omittable = (*MASKS, "position_ids")
    works_on = "last"
    examples = (
        "input: [B, T, 24]\nattention(6, kv_heads=2, causal=True, rope=True, bias=False)",
        "input x: [B, T, 12]\ninput keep: bool[B, T]\nattention(x, 3, mask=keep)",
        "input: [B, 15, 14]\nattention(2, relative_position_bias=True, spatial_shape=(3, 5))",
        "input x: [B, T, 8]\ninput at: int64[B, T]\nattention(x, 2, rope=True, position_ids=at)",
        "input: [B, N, 3, 8]\nfeature_axis(-1)\nattention(2, score_bias=weight(2, 3, 3))",
    )
    ignores_sizes = True

    def solve(self, a: AttentionArgs, rules: Rules) -> None:
        solve_self_attention(a, a.positions, rules, a.eps)

    def kernel(self, a: AttentionArgs) -> Kernel:
        positions = a.positions
        bias = new("impl/position_bias.py:Alibi", a.heads) if positions.alibi else None
        if positions.relative_position_bias:
            bias = new("impl/position_bias.py:GridBias", positions.rotary.grid, a.heads)
        return head_kernel(a, a.T)._replace(
            causal=positions.causal,
            window=positions.window_size,
            position_bias=bias,
            learns_position_bias=positions.relative_position_bias,
        )

    def effective_arguments(self, a: AttentionArgs) -> dict[str, object]:
        return {"head_dim": a.projections.head_dim, "kv_heads": a.projections.kv_heads}

    def weights(self, a: AttentionArgs) -> Weights:
        weights = a.projections.weights(a.D, a.D)
        if a.positions.relative_position_bias and (grid := a.positions.rotary.grid):
            weights["kernel.position_bias.weight"] = (product(2 * size - 1 for size in grid), a.heads)
        return weights

    def weight_roles(self, a: AttentionArgs) -> Roles | None:
        """With a position bias, the heads also differ in something that is not a projection."""
        return None if self.kernel(a).position_bias else a.projections.roles()

    def input_roles(self, a: AttentionArgs) -> Roles:
        return self.kernel(a).roles()

    def macs(self, a: AttentionArgs) -> Dim:
        return a.projections.macs(self.kernel(a), a.D, a.D)

    def memory(self, a: AttentionArgs) -> Memory:
        return a.projections.memory(self.kernel(a), a.x, a.positions.rope)

    def state_shapes(self, a: AttentionArgs) -> dict[str, Shape]:
        width = a.projections.head_dim
        return self.kernel(a).state_shapes(width, width) if a.positions.causal else {}

    def module(self, a: AttentionArgs) -> Lowering:
        positions = a.positions
        rope = (
            rotary(positions.rotary, a.projections.head_dim, positions.rope_theta) if positions.rope else None
        )
        return a.projections.module(a.D, self.kernel(a), rope=rope)

    def derived_inputs(self, a: AttentionArgs) -> dict[str, Lowering]:
        return _grid_inputs(a.positions.rotary)

    def reads(self, a: AttentionArgs) -> Keys | None:
        return self.keys_read(a, a.x, a.positions.causal, packs=True)

    def is_causal(self, a: AttentionArgs, time: Dim) -> bool | Advice:
        return self.kernel(a).looks_only_back(time)


class CrossAttentionArgs(HeadArgs):
    _ = KEYWORD_ONLY
    eps = QK_EPS
    context: Port
    S: Dim
    C: Dim


class CrossAttention(Attending[CrossAttentionArgs]):
    """Attention from one sequence to another.

    As `attention`, with the queries from `x` and the keys and values from `context`, whose length and width
    may differ.

    Parameters: `2 * (D * heads + C * kv_heads) * head_dim`, plus the biases, and `2 * head_dim` for
    `qk_norm="rms_norm"`.
    """

    identity = "cross_attention@1"
    ignores_sizes = True
    ports = f"x[B, T, D], context[B, S, C], {MASK_PORTS} -> out[B, T, D]"
    omittable = MASKS
    works_on = "last"
    examples = (
        "input x: [B, T, 15]\ninput memory: [B, S, 7]\ncross_attention(x, memory, 3)",
        "input x: [B, 5, 14]\ninput memory: [B, S, 11]\ninput keep: bool[B, S]\n"
        "cross_attention(x, memory, 2, mask=keep)",
    )

    def solve(self, a: CrossAttentionArgs, rules: Rules) -> None:
        solve_heads(a, rules, a.S, a.eps)

    def effective_arguments(self, a: CrossAttentionArgs) -> dict[str, object]:
        return {"head_dim": a.projections.head_dim, "kv_heads": a.projections.kv_heads}

    def weights(self, a: CrossAttentionArgs) -> Weights:
        return a.projections.weights(a.D, a.C)

    def weight_roles(self, a: CrossAttentionArgs) -> Roles:
        return a.projections.roles()

    def input_roles(self, a: CrossAttentionArgs) -> Roles:
        return head_kernel(a, a.S).roles()

    def macs(self, a: CrossAttentionArgs) -> Dim:
        return a.projections.macs(head_kernel(a, a.S), a.D, a.C)

    def memory(self, a: CrossAttentionArgs) -> Memory:
        return a.projections.memory(head_kernel(a, a.S), a.x)

    def state_shapes(self, a: CrossAttentionArgs) -> dict[str, Shape]:
        return head_kernel(a, a.S).state_shapes(a.projections.head_dim, a.projections.head_dim)

    def module(self, a: CrossAttentionArgs) -> Lowering:
        return a.projections.module(a.D, head_kernel(a, a.S), context_width=None if a.C == a.D else a.C)

    def reads(self, a: CrossAttentionArgs) -> Keys | None:
        return self.keys_read(a, a.context, causal=False, packs=True)

    def is_causal(self, a: CrossAttentionArgs, time: Dim) -> bool | Advice:
        return time != a.S or Advice("to attend to the sequence itself, use `attention` with `causal=True`")


class JointAttentionArgs(TokenArgs):
    heads = HEADS
    _ = KEYWORD_ONLY
    head_dim = HEAD_DIM
    qk_norm = QK_NORM
    bias = BIAS
    dropout = DROPOUT
    eps = QK_EPS
    S: Dim
    C: Dim
    projections: Projections


class JointAttention(BuiltIn[JointAttentionArgs]):
    """Attention over two sequences together, each with its own weights (MMDiT).

    Each stream (`main` and `context`) has the four projections of `attention`. Their queries, keys and values
    are joined along the tokens for one softmax, and the result is split again.

    Parameters: `4 * (D + C) * heads * head_dim`, plus the biases, and `4 * head_dim` for
    `qk_norm="rms_norm"`.
    """

    identity = "joint_attention@1"
    ports = "x[B, T, D], context[B, S, C] -> out[B, T, D], ctx_out[B, S, C]"
    features = -1
    examples = (
        "input image: [B, T, 15]\ninput text: [B, S, 7]\noutput a\noutput b\n"
        "a, b = joint_attention(image, text, 3)",
    )

    def solve(self, a: JointAttentionArgs, rules: Rules) -> None:
        head_dim = a.head_dim or even_share(rules, a.D, a.heads)
        a.projections = Projections(a.heads, a.heads, head_dim, a.bias, a.bias, a.bias, a.qk_norm, a.eps)

    def kernel(self, a: JointAttentionArgs) -> Kernel:
        return Kernel(a.B, a.heads, a.heads, a.T + a.S, a.T + a.S, a.x.dtype, a.dropout)

    def effective_arguments(self, a: JointAttentionArgs) -> dict[str, object]:
        return {"head_dim": a.projections.head_dim}

    def weights(self, a: JointAttentionArgs) -> Weights:
        return a.projections.weights(a.D, a.D, "main.") | a.projections.weights(a.C, a.C, "context.")

    def weight_roles(self, a: JointAttentionArgs) -> Roles:
        return a.projections.roles("main.") | a.projections.roles("context.")

    def macs(self, a: JointAttentionArgs) -> Dim:
        tokens, inner = a.T + a.S, a.heads * a.projections.head_dim
        return product((2, a.B, inner, 2 * (a.T * a.D + a.S * a.C) + tokens * tokens))

    def memory(self, a: JointAttentionArgs) -> Memory:
        joint = a.projections.memory(self.kernel(a), a.x)
        heads = product((a.B, a.T + a.S, a.heads, a.projections.head_dim))
        return Memory(saved=joint.saved + heads, scratch=joint.scratch + 3 * heads)

    def torch(self, a: JointAttentionArgs) -> Lowering:
        streams = [a.projections.module(width, self.kernel(a)) for width in (a.D, a.C)]
        return new("impl/attention.py:JointAttention", *streams)


_HAS_ROTARY_PART = ("qk_rope_head_dim above 0", lambda a: a.qk_rope_head_dim != 0)
_ROTATES = ("qk_rope_head_dim above 0 and rope=True", lambda a: a.rope and a.qk_rope_head_dim != 0)


class LatentAttentionArgs(MaskArgs):
    heads = HEADS
    kv_lora_rank = Size.field(REQUIRED, "Width of the latent for keys and values.")
    _ = KEYWORD_ONLY
    q_lora_rank = Size.field(None, "Width of a latent for the queries; 0 is none.", low=0, sample=(5,))
    qk_nope_head_dim = Size.field(None, "Unrotated width of a query or key; by default `D / heads`.")
    qk_rope_head_dim = Size.field(0, "Rotated width of a query or key.", low=0, sample=(2,))
    v_head_dim = Size.field(None, "Width of a head's values; by default `D / heads`.", sample=(3,))
    causal = Flag.field(True, CAUSAL.help)
    bias = Flag.field(False, "Give a bias to the projections into the latents, and to the output.")
    softmax_scale = Float.field(
        None, "Multiplies the scores; by default `1 / sqrt(qk)`.", above=0, alias="scale"
    )
    dropout = DROPOUT
    eps = Float.field(1e-6, "Epsilon of the latents' norms.", above=0)
    rope = Flag.field(True, "False leaves the shared features unrotated.", needs=_HAS_ROTARY_PART)
    rope_theta = theta_argument(_ROTATES)
    rotary = Group(RotaryArgs, needs=_ROTATES)
    spatial_shape = grid_argument(_ROTATES)
    #: `qk_nope_head_dim` and `v_head_dim`, or their defaults.
    nope_dim: Dim
    value_dim: Dim
    qk: Dim
    rotates: bool


class LatentAttention(Attending[LatentAttentionArgs]):
    """Multi-head latent attention (DeepSeek's MLA).

    Keys and values expand from one RMS-normalised latent of `kv_lora_rank` features, and with `q_lora_rank`
    the queries do too. Each head's query and key end in `qk_rope_head_dim` rotary features, and all heads
    share that part of the key. The weights have DeepSeek's names; its checkpoints need
    `rope_interleaved=True`. `mask`, `score_bias` and `position_ids` are as in `attention`.

    DeepSeek's YaRN settings are written as its config gives them: `factor` is `rope_scale`,
    `original_max_position_embeddings` is `rope_original_length`, and the others take the prefix `rope_`. The
    default `softmax_scale` is then multiplied by `(0.1 * rope_mscale_all_dim * ln(rope_scale) + 1) ** 2`.

    Parameters, with `qk = qk_nope_head_dim + qk_rope_head_dim`: `D * heads * qk` for the queries (or
    `q_lora_rank * (D + 1 + heads * qk)`), `D * (kv_lora_rank + qk_rope_head_dim)`,
    `kv_lora_rank * (1 + heads * (qk_nope_head_dim + v_head_dim))`, `heads * v_head_dim * D`, and the biases.
    """

    identity = "latent_attention@1"
    ports = Attention.ports
    works_on = "last"
    examples = (
        "input: [B, T, 15]\nlatent_attention(3, 7)",
        "input: [B, T, 13]\n"
        "latent_attention(2, 7, q_lora_rank=11, qk_nope_head_dim=3, qk_rope_head_dim=4, v_head_dim=5)",
    )

    def solve(self, a: LatentAttentionArgs, rules: Rules) -> None:
        a.nope_dim = a.qk_nope_head_dim or even_share(rules, a.D, a.heads)
        if a.v_head_dim is None and a.qk_nope_head_dim is None:
            a.value_dim = a.nope_dim
        else:
            a.value_dim = a.v_head_dim or even_share(rules, a.D, a.heads)
        a.qk = a.nope_dim + a.qk_rope_head_dim
        solve_masks(a, rules, a.x.shape[:-2], a.heads, a.T)
        solve_grid(a.rotary, rules, a.spatial_shape, a.T)
        a.rotates = a.rope and a.qk_rope_head_dim != 0
        require_rotation(a.rotary, rules, a.rotates, _ROTATES[0])
        if a.rotates:
            solve_rotary(a.rotary, rules, a.T, a.qk_rope_head_dim, "qk_rope_head_dim")

    def kernel(self, a: LatentAttentionArgs) -> Kernel:
        scale = a.softmax_scale
        if scale is None and (strength := a.rotary.rope_mscale_all_dim):
            scale = yarn_magnitude(a.rotary, strength) ** 2 / evaluate(a.qk, {}) ** 0.5
        plain = masked_kernel(a, a.heads, a.heads, a.T, a.x.dtype, a.dropout)
        return plain._replace(causal=a.causal, scale=scale)

    def effective_arguments(self, a: LatentAttentionArgs) -> dict[str, object]:
        return {"qk_nope_head_dim": a.nope_dim, "v_head_dim": a.value_dim, "rope": a.rotates}

    def weights(self, a: LatentAttentionArgs) -> Weights:
        queries = linear_weights("q_proj", a.D, a.heads * a.qk, False)
        if a.q_lora_rank:
            queries = (
                linear_weights("q_a_proj", a.D, a.q_lora_rank, a.bias)
                | {"q_a_layernorm.weight": (a.q_lora_rank,)}
                | linear_weights("q_b_proj", a.q_lora_rank, a.heads * a.qk, False)
            )
        return (
            queries
            | linear_weights("kv_a_proj_with_mqa", a.D, a.kv_lora_rank + a.qk_rope_head_dim, a.bias)
            | {"kv_a_layernorm.weight": (a.kv_lora_rank,)}
            | linear_weights("kv_b_proj", a.kv_lora_rank, a.heads * (a.nope_dim + a.value_dim), False)
            | linear_weights("o_proj", a.heads * a.value_dim, a.D, a.bias)
        )

    def macs(self, a: LatentAttentionArgs) -> Dim:
        projections = sum(product(shape) for shape in self.weights(a).values() if len(shape) == 2)
        return product((a.rows, a.T, projections + a.heads * a.T * (a.qk + a.value_dim)))

    def memory(self, a: LatentAttentionArgs) -> Memory:
        mixing = self.kernel(a).memory(a.qk, a.value_dim)
        heads = product((a.rows, a.T, a.heads, 2 * (a.qk + a.value_dim)))
        latents = product((a.rows, a.T, a.kv_lora_rank + (a.q_lora_rank or 0)))
        expanded = product((a.rows, a.T, a.heads, a.nope_dim))
        saved, scratch = mixing.saved + 3 * latents, mixing.scratch + latents
        return mixing._replace(saved=saved + heads + expanded, scratch=scratch + heads + expanded)

    def state_shapes(self, a: LatentAttentionArgs) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {
            "latent": (a.rows, a.T, a.kv_lora_rank),
            "shared_key": (a.rows, 1, a.T, a.qk_rope_head_dim),
        }
        return shapes if a.causal else {}

    def module(self, a: LatentAttentionArgs) -> Lowering:
        return new(
            "impl/latent_attention.py:LatentAttention",
            a.D,
            a.heads,
            self.kernel(a).module(),
            kv_rank=a.kv_lora_rank,
            q_rank=a.q_lora_rank or None,
            nope_dim=a.nope_dim,
            rope_dim=a.qk_rope_head_dim,
            value_dim=a.value_dim,
            bias=a.bias,
            eps=a.eps,
            **present(rope=rotary(a.rotary, a.qk_rope_head_dim, a.rope_theta) if a.rotates else None),
        )

    def derived_inputs(self, a: LatentAttentionArgs) -> dict[str, Lowering]:
        return _grid_inputs(a.rotary)

    def reads(self, a: LatentAttentionArgs) -> Keys | None:
        return self.keys_read(a, a.x, a.causal, packs=False)

    def is_causal(self, a: LatentAttentionArgs, time: Dim) -> bool | Advice:
        return self.kernel(a).looks_only_back(time)


class ScaledDotProductArgs(MaskArgs):
    _ = KEYWORD_ONLY
    causal = CAUSAL
    scale = SCALE
    dropout = DROPOUT
    window_size = WINDOW
    logit_softcap = SOFTCAP
    q: Port
    k: Port
    v: Port
    S: Dim
    K: Dim
    V: Dim
    heads: Dim
    kv_heads: Dim


class ScaledDotProduct(Attending[ScaledDotProductArgs]):
    """Attention without projections: `softmax(q @ k.T * scale) @ v`.

    `q` is `[B, heads, T, d]`, `k` is `[B, kv_heads, S, d]` and `v` is `[B, kv_heads, S, e]`, or all three
    lack the axis of heads. The result is shaped like `q`, with `e` features. `mask` and `score_bias` are as
    in `attention`. Further axes may follow `B`. `causal` and `window_size` need as many queries as keys.

    Parameters: none.
    """

    identity = "scaled_dot_product@1"
    ports = f"q[B, ..., T, K], k[*], v[*], {MASK_PORTS} -> out[B, ..., T, V]"
    omittable = MASKS
    examples = (
        "input q: [B, 6, T, 5]\ninput k: [B, 2, T, 5]\ninput v: [B, 2, T, 7]\nscaled_dot_product(q, k, v)",
        "input q: [B, T, 5]\ninput memory: [B, S, 5]\ninput keep: bool[B, S]\n"
        "scaled_dot_product(q, memory, memory, mask=keep)",
    )

    def pattern(self, a: ScaledDotProductArgs) -> str:
        return self.ports if a.q.has_batch else self.ports.replace("[B, ", "[")

    def solve(self, a: ScaledDotProductArgs, rules: Rules) -> None:
        leading = a.q.shape[: -3 if a.q.rank > 3 else -2]
        for name, port in (("k", a.k), ("v", a.v)):
            rules.rank(port, a.q.rank)
            for found, wanted in zip(port.shape, leading, strict=False):
                rules.equal(found, wanted, f"`{name}` has a batch of {{0}}, but `q` has {{1}}")
            if port.dtype != a.q.dtype:
                rules.refuse(f"`{name}` is {port.dtype}, but `q` is {a.q.dtype}", code="E_DTYPE")
        a.S, a.V, a.heads, a.kv_heads = a.k.shape[-2], a.v.shape[-1], 1, 1
        rules.equal(a.k.shape[-1], a.K, "`k` has {0} features, but `q` has {1}")
        rules.equal(a.v.shape[-2], a.S, "there are {0} values for {1} keys")
        if a.q.rank > 3:
            a.heads, a.kv_heads = a.q.shape[-3], a.k.shape[-3]
            rules.equal(a.v.shape[-3], a.kv_heads, "`v` has {0} heads, but `k` has {1}")
            rules.multiple(a.heads, a.kv_heads, "{0} heads cannot share {1} key and value heads evenly")
        if a.causal or a.window_size:
            rules.equal(a.T, a.S, "hiding keys by position needs equal lengths, not {0} queries and {1} keys")
        solve_masks(a, rules, leading, a.heads, a.S)

    def kernel(self, a: ScaledDotProductArgs) -> Kernel:
        plain = masked_kernel(a, a.heads, a.kv_heads, a.S, a.q.dtype, a.dropout)
        return plain._replace(causal=a.causal, window=a.window_size, scale=a.scale, cap=a.logit_softcap)

    def macs(self, a: ScaledDotProductArgs) -> Dim:
        return product((a.rows, a.heads, a.T, a.S, a.K + a.V))

    def memory(self, a: ScaledDotProductArgs) -> Memory:
        mixing = self.kernel(a).memory(a.K, a.V)
        return mixing._replace(keeps="both")

    def state_shapes(self, a: ScaledDotProductArgs) -> dict[str, Shape]:
        return self.kernel(a).state_shapes(a.K, a.V) if a.causal else {}

    def module(self, a: ScaledDotProductArgs) -> Lowering:
        scores = self.kernel(a).module()
        return scores if a.q.rank > 3 else new("impl/dot_product.py:BareAttention", scores, has_heads=False)

    def is_causal(self, a: ScaledDotProductArgs, time: Dim) -> bool | Advice:
        if time in (a.K, a.V):
            return False
        return time != a.S or (time == a.T and self.kernel(a).looks_only_back(time))

    def cached(self, a: ScaledDotProductArgs, time: Dim) -> Lowering | None:
        if time != a.S:
            return None
        scores = self.kernel(a).module()
        return given_cache(new("impl/dot_product.py:BareAttention", scores, has_heads=a.q.rank > 3))
