"""The position schemes of attention, as layers of their own."""

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Flag, Int, Size
from netdsl.operators.declaration import Memory, Weights
from netdsl.operators.lowering import Lowering, Port, new
from netdsl.operators.record import Args, Group
from netdsl.operators.rules import Rules
from netdsl.operators.stepping import called_with, given_cache, mentions
from netdsl.shapes.dims import Dim, Shape, product

from ._attention import HEADS, even_share
from ._base import BuiltIn, TokenArgs
from ._rotary import (
    RotaryArgs,
    free_grid_positions,
    grid_argument,
    partial_argument,
    rotary,
    solve_grid,
    solve_rotary,
    theta_argument,
)
from .embedding import Positional


class RopeArgs(TokenArgs):
    heads = Size.field(1, "Number of heads. A rank-4 input has them on axis 1 already.")
    _ = KEYWORD_ONLY
    rope_dim = partial_argument()
    theta = theta_argument()
    rotary = Group(RotaryArgs)
    spatial_shape = grid_argument()
    position_ids: Port | None
    head_dim: Dim


class Rope(Positional[RopeArgs]):
    """Rotary position embedding.

    In each head, features `i` and `i + d/2` of the token at position `t` turn together by the angle
    `t * theta ** (-2i / d)`, as in Llama. The input is `[B, T, heads * d]` or `[B, heads, T, d]`.
    `position_ids`, ints `[B, T]`, `[1, T]` or an `arange`, take the place of `t`. With `spatial_shape`, each
    axis of the grid turns an equal share of the pairs; its sizes may be free. Angles are at least float32.

    Parameters: none.
    """

    identity = "rope@1"
    category = "attention"
    ignores_sizes = True
    ports = "x[B, ..., T, D], position_ids?[*]:index -> out[B, ..., T, D]"
    examples = (
        "input: [B, T, 12]\nrope(3)",
        "input: [B, 3, 35, 8]\nrope(spatial_shape=(5, 7))",
        "input x: [B, T, 12]\ninput at: int64[B, T]\nrope(x, 3, position_ids=at)",
        'input: [B, 8, H, W]\nrearrange("b c h w -> b (h w) c")\nrope(2, spatial_shape=(H, W))',
    )

    def solve(self, a: RopeArgs, rules: Rules) -> None:
        rules.rank(a.x, 3, 4)
        a.head_dim = even_share(rules, a.D, a.heads) if a.x.rank == 3 else a.D
        if a.x.rank == 4 and a.heads != 1:
            rules.equal(a.x.shape[1], a.heads, "axis 1 holds {0} heads, but `heads` is {1}", "heads")
        if ids := a.position_ids:
            rules.rank(ids, *([2] if ids.has_batch else [2, 1]))
            rules.equal(ids.shape[-1], a.T, "there are {0} `position_ids` in a row, but {1} tokens")
            if ids.rank == 2 and ids.shape[0] != 1:
                rules.equal(ids.shape[0], a.B, "axis 0 of `position_ids` is {0}, but the batch is {1}")
        solve_grid(a.rotary, rules, a.spatial_shape, a.T)
        solve_rotary(a.rotary, rules, a.T, a.head_dim, "heads", a.rope_dim)

    def memory(self, a: RopeArgs) -> Memory:
        positions = product(a.position_ids.shape) if a.position_ids else a.T
        return Memory("nothing", saved=positions * a.head_dim, scratch=product(a.x.shape))

    def torch(self, a: RopeArgs) -> Lowering:
        head_dim = a.head_dim if a.x.rank == 3 else None
        layer = new("impl/rotary.py:RotaryLayer", rotary(a.rotary, a.head_dim, a.theta), head_dim=head_dim)
        positions = a.position_ids or free_grid_positions(a.rotary)
        return called_with(layer, a.x, positions) if positions else layer

    def causal(self, a: RopeArgs, time: Dim) -> bool:
        return time != a.D and not mentions(a.spatial_shape, time)

    def cached(self, a: RopeArgs, time: Dim) -> Lowering | None:
        return None if a.position_ids else super().cached(a, time)


class RelativeBiasArgs(Args):
    heads = Size.field(REQUIRED, HEADS.help, dim="N")
    _ = KEYWORD_ONLY
    buckets = Int.field(32, "Rows of the table.", low=2, sample=(5,))
    max_distance = Int.field(128, "Distances from this one up share the last bucket.", sample=(19,))
    bidirectional = Flag.field(True, "Give later keys their own buckets. Use False with causal attention.")
    T: Dim


class RelativeBias(BuiltIn[RelativeBiasArgs]):
    """T5's learned bias of attention scores, by bucketed distance.

    It reads `x` only for its length. Pass the result as `score_bias=` to any number of attention layers.
    Half of a direction's buckets hold one short distance each; the rest widen logarithmically up to
    `max_distance`.

    Parameters: `buckets * heads`.
    """

    identity = "relative_bias@1"
    category = "attention"
    ports = "x[B, T, ...]:any -> out[1, N, T, T]:compute"
    examples = ("input: [B, T, 15]\nattention(x, 3, score_bias=relative_bias(x, 3), scale=1.0)",)
    reads_values = False
    mixes = (-1,)

    def solve(self, a: RelativeBiasArgs, rules: Rules) -> None:
        exact = a.buckets // (4 if a.bidirectional else 2)
        rules.at_least(exact, 1, f"two directions need at least 4 buckets, not {a.buckets}", "buckets")
        message = (
            f"`max_distance` is {{0}}, but distances below {exact} have a bucket each: it must be above that"
        )
        rules.at_least(a.max_distance, exact + 1, message, "max_distance")

    def weights(self, a: RelativeBiasArgs) -> Weights:
        return {"weight": (a.buckets, a.heads)}

    def memory(self, a: RelativeBiasArgs) -> Memory:
        buckets = 8 * a.T * a.T
        return Memory("nothing", scratch=a.heads * a.T * a.T, saved_bytes=buckets, scratch_bytes=buckets)

    def torch(self, a: RelativeBiasArgs) -> Lowering:
        return new(
            "impl/position_bias.py:BucketBias",
            a.heads,
            buckets=a.buckets,
            max_distance=a.max_distance,
            bidirectional=a.bidirectional,
        )

    def causal(self, a: RelativeBiasArgs, time: Dim) -> bool:
        return True

    def state_shapes(self, a: RelativeBiasArgs) -> dict[str, Shape]:
        return {}

    def cached(self, a: RelativeBiasArgs, time: Dim) -> Lowering | None:
        return given_cache(self.torch(a)) if time == a.T else None
