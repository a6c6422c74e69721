"""From ids, positions and coordinates to features, and from a sequence to one vector."""

from collections.abc import Iterator
from typing import TypeVar

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, REQUIRED, Choice, Flag, Float, Int, Size
from netdsl.operators.declaration import Memory, Weights
from netdsl.operators.lowering import Lowering, Port, call, method, new, subscript
from netdsl.operators.meanings import Need
from netdsl.operators.positions import Cut, Kept, Reads, SamePosition
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import CACHE, uncalled
from netdsl.shapes.dims import Dim, Shape, product

from ._base import BuiltIn, TokenArgs, WidthArgs

_MAX_PERIOD = Float.field(10000.0, "The frequencies fall from 1 towards its inverse.", above=0)


TokenRecord = TypeVar("TokenRecord", bound=TokenArgs)


class Positional(BuiltIn[TokenRecord]):
    """A layer whose module takes the `positions` of its tokens."""

    mixes = (-1,)

    def torch(self, a: TokenRecord) -> Lowering:
        raise NotImplementedError

    def state_shapes(self, a: TokenRecord) -> dict[str, Shape]:
        return {}

    def reads(self, a: TokenRecord) -> Reads | None:
        return SamePosition(packs=False) if self.is_built_in and a.x.rank == 3 else None

    def cached(self, a: TokenRecord, time: Dim) -> Lowering | None:
        if time != a.T:
            return None
        return call("impl/cache.py:at_position", uncalled(self.torch(a)), a.x, CACHE)


class EmbeddingArgs(WidthArgs):
    num_embeddings = Size.field(REQUIRED, "Number of distinct ids.")
    dim = Size.field(INFERRED, "Width of the vectors.", dim="D")
    _ = KEYWORD_ONLY
    padding_idx = Int.field(
        None, "The id of padding; negative counts from the end.", low=-(2**31), sample=(0, -1)
    )
    ids: Port


class Embedding(BuiltIn[EmbeddingArgs]):
    """A learned vector for each id.

    `out = weight[ids]`, where every id lies from 0 to `num_embeddings - 1`. The table starts at
    `normal(std=0.02)`. As in torch, the row `padding_idx` starts at zero and looking it up gives it no
    gradient. An `init=` or a checkpoint sets it like any other row.

    Parameters: `num_embeddings * dim`.
    """

    identity = "embedding@1"
    ignores_sizes = True
    ports = "ids[B, ...]:index -> out[B, ..., D]:compute"
    features = -1
    examples = ("input: int64[B, T]\nembedding(101, 13)", "input: int64[B]\noutput: [B, 7]\nembedding(11)")
    mixes = ()

    def solve(self, a: EmbeddingArgs, rules: Rules) -> None:
        rules.index_within(a.ids, a.num_embeddings)
        if a.padding_idx is not None:
            rows = a.padding_idx + 1 if a.padding_idx >= 0 else -a.padding_idx
            message = f"`padding_idx` is {a.padding_idx}, but the table has only {{0}} rows"
            rules.at_least(a.num_embeddings, rows, message, "padding_idx")

    def weights(self, a: EmbeddingArgs) -> Weights:
        return {"weight": (a.num_embeddings, a.D)}

    def torch(self, a: EmbeddingArgs) -> Lowering:
        if a.padding_idx is not None:
            return new("impl/embedding.py:PaddedEmbedding", a.num_embeddings, a.D, padding_idx=a.padding_idx)
        return new("impl/embedding.py:Embedding", a.num_embeddings, a.D)


class PosEmbedArgs(TokenArgs):
    max_len = Size.field(REQUIRED, "Number of positions in the table.")


class PosEmbed(Positional[PosEmbedArgs]):
    """Adds a learned vector for each position.

    `out = x + weight[:T]`, which requires `T <= max_len`. The table starts at `normal(std=0.02)`.

    Parameters: `max_len * D`.
    """

    identity = "pos_embed@1"
    ports = "x[B, T, D] -> out[B, T, D]"
    features = -1
    examples = ("input: [B, T, 7]\npos_embed(61)",)
    keeps = "nothing"

    def solve(self, a: PosEmbedArgs, rules: Rules) -> None:
        rules.at_least(a.max_len, a.T, "the table has {0} positions, but there are {1} tokens", "max_len")

    def weights(self, a: PosEmbedArgs) -> Weights:
        return {"weight": (a.max_len, a.D)}

    def torch(self, a: PosEmbedArgs) -> Lowering:
        return new("impl/embedding.py:PositionEmbedding", a.max_len, a.D)


class SinusoidalPositionsArgs(TokenArgs):
    _ = KEYWORD_ONLY
    max_period = _MAX_PERIOD
    interleaved = Flag.field(True, "Alternate sines and cosines. False puts all the sines first.")


class SinusoidalPositions(Positional[SinusoidalPositionsArgs]):
    """Adds the Transformer's fixed sines and cosines of each position, at any length.

    Position `t` gets `sin(t * f)` and `cos(t * f)` for the frequencies `f = max_period ** (-2i / D)`.

    Parameters: none.
    """

    identity = "sinusoidal_positions@1"
    ports = "x[B, T, D] -> out[B, T, D]"
    features = -1
    examples = ("input: [B, T, 14]\nsinusoidal_positions()", "input: [B, 5, D]\nsinusoidal_positions()")
    keeps = "nothing"

    def solve(self, a: SinusoidalPositionsArgs, rules: Rules) -> None:
        rules.multiple(a.D, 2, "sines and cosines come in pairs, but the width {0} is odd")

    def torch(self, a: SinusoidalPositionsArgs) -> Lowering:
        target = "impl/embedding.py:SinusoidalPositions"
        return new(target, max_period=a.max_period, interleaved=a.interleaved)


class ClsToken(BuiltIn[TokenArgs]):
    """Puts one learned token before the sequence.

    Its `weight` is `[1, 1, D]`, and starts at `normal(std=0.02)`.

    Parameters: `D`.
    """

    identity = "cls_token@1"
    ports = "x[B, T, D] -> out[B, T + 1, D]"
    features = -1
    examples = ("input: [B, T, 7]\ncls_token()",)
    keeps = "nothing"

    def weights(self, a: TokenArgs) -> Weights:
        return {"weight": (1, 1, a.D)}

    def torch(self, a: TokenArgs) -> Lowering:
        return new("impl/embedding.py:ClassToken", a.D)


class PoolTokensArgs(Args):
    mode = Choice.field("mean", "How to reduce.", ("mean", "first", "last", "max"))
    mask: Port | None


class PoolTokens(BuiltIn[PoolTokensArgs]):
    """Reduces a sequence to one vector.

    It is the mean or the maximum of each feature over the tokens, or the first or the last token.

    `mask` is a bool `[B, T]` in which True marks a token. The other positions, wherever they are, do not
    count. A row without a token gives zeros.

    Parameters: none.
    """

    identity = "pool_tokens@1"
    passes = "averaged"
    ports = "x[B, T, D], mask?[B, T]:bool -> out[B, D]"
    features = -1
    examples = (
        "input: [B, T, 7]\npool_tokens()",
        "input x: [B, T, 7]\ninput keep: bool[B, T]\npool_tokens(x, mask=keep)",
    )

    def needs(self, a: PoolTokensArgs) -> Iterator[Need]:
        if a.mode == "first":
            yield Need(a.x, "first step")
        elif a.mode == "last" and a.x.shape[1] != 1:
            yield Need(a.x, "last step", advice=Advice('pool all the steps with "mean"', {"mode": "mean"}))

    def reads(self, a: PoolTokensArgs) -> Reads | None:
        if a.mask is not None:
            return Kept(a.mask.slot)
        return {"first": Cut(0), "last": Cut(-1)}.get(a.mode)

    def memory(self, a: PoolTokensArgs) -> Memory:
        if a.mask is not None:
            copy = product(a.x.shape) if a.mode in ("mean", "max") else 0
            return Memory("nothing" if copy else "inputs", saved=copy if a.mode == "max" else 0, scratch=copy)
        return Memory("both" if a.mode == "max" else "nothing", view=a.mode in ("first", "last"))

    def torch(self, a: PoolTokensArgs) -> Lowering:
        if a.mask is not None:
            if a.mode in ("first", "last"):
                return call("impl/masked_pooling.py:masked_end", a.x, a.mask, last=a.mode == "last")
            if a.mode == "mean":
                return call("impl/masked_pooling.py:masked_mean", a.x, a.mask)
            return call("impl/masked_pooling.py:masked_max", a.x, a.mask)
        if a.mode in ("first", "last"):
            return subscript(a.x, slice(None), 0 if a.mode == "first" else -1)
        return method(a.x, "mean" if a.mode == "mean" else "amax", dim=1)


class GatherTokenArgs(Args):
    _ = KEYWORD_ONLY
    mode = Choice.field("argmax", "Which position to take.", ("argmax",))
    ids: Port


class GatherToken(BuiltIn[GatherTokenArgs]):
    """Picks from each sequence the token at the position of its largest id.

    `out[b] = x[b, argmax(ids[b])]`, which is how CLIP finds its end-of-text token. The first of equals wins.

    Parameters: none.
    """

    identity = "gather_token@1"
    ports = "x[B, T, D], ids[B, T]:index -> out[B, D]"
    features = -1
    examples = ("input ids: int64[B, T]\ngather_token(embedding(101, 7), ids)",)
    keeps = "nothing"

    def torch(self, a: GatherTokenArgs) -> Lowering:
        return call("impl/embedding.py:token_at_largest_id", a.x, a.ids)


class FourierFeaturesArgs(WidthArgs):
    num_frequencies = Size.field(REQUIRED, "Number of random directions.", dim="F")
    _ = KEYWORD_ONLY
    scale = Float.field(8.0, "Standard deviation of the frequencies.", above=0)
    F: Dim


class FourierFeatures(BuiltIn[FourierFeaturesArgs]):
    """Random Fourier features of coordinates.

    `out = [sin(2 * pi * x @ frequencies), cos(2 * pi * x @ frequencies)]` on the last axis. `frequencies` is
    a `[D, num_frequencies]` buffer, drawn once from `normal(std=scale)` and kept in the state dict.

    Parameters: none.
    """

    identity = "fourier_features@1"
    ports = "x[B, ..., D]:compute -> out[B, ..., 2*F]"
    works_on = "last"
    features = -1
    examples = ("input: [B, N, 3]\nfourier_features(7)",)
    mixes = (-1,)

    def buffers(self, a: FourierFeaturesArgs) -> Weights:
        return {"frequencies": (a.D, a.F)}

    def macs(self, a: FourierFeaturesArgs) -> Dim:
        return product((*a.x.shape, a.F))

    def memory(self, a: FourierFeaturesArgs) -> Memory:
        angles = product((a.B, *a.between, a.F))
        return Memory("nothing", saved=angles, scratch=3 * angles)

    def torch(self, a: FourierFeaturesArgs) -> Lowering:
        return new("impl/embedding.py:FourierFeatures", a.D, a.F, scale=a.scale)


class SinusoidalEmbedArgs(Args):
    features = Size.field(INFERRED, "Width of the result, a multiple of `2 * D`.", dim="F", alias="dim")  # type: ignore[assignment]
    _ = KEYWORD_ONLY
    max_period = _MAX_PERIOD
    F: Dim
    count: Dim


class SinusoidalEmbed(BuiltIn[SinusoidalEmbedArgs]):
    """Sines and cosines of a few numbers, such as a diffusion time step.

    The input is `[B, D]`, or `[B]` for one number, and may hold integers. Each number `v` in turn gives
    `n = features / (2 * D)` sines and then as many cosines, of `v * max_period ** (-i / n)`.

    Parameters: none.
    """

    identity = "sinusoidal_embed@1"
    ports = "x[B, ...]:number -> out[B, F]:compute"
    features = -1
    examples = ("input: [B, 3]\nsinusoidal_embed(30)", "input: int64[B]\noutput: [B, 14]\nsinusoidal_embed()")

    def solve(self, a: SinusoidalEmbedArgs, rules: Rules) -> None:
        rules.rank(a.x, 2, 1)
        message = "{0} features are not a multiple of {1}, a sine and a cosine for each input number"
        a.count = rules.quotient(a.F, 2 * product(a.x.shape[1:]), message, "features")

    def torch(self, a: SinusoidalEmbedArgs) -> Lowering:
        return new("impl/embedding.py:SinusoidalEmbedding", a.count, max_period=a.max_period)
