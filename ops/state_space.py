"""Causal sequence layers with a state of fixed size, computed a chunk of positions at a time."""

from typing import TypeVar

from netdsl.operators.arguments import (
    INFERRED,
    KEYWORD_ONLY,
    REQUIRED,
    Choice,
    Field,
    Flag,
    Float,
    Int,
    Size,
    when,
)
from netdsl.operators.declaration import Memory, Weights, linear_weights
from netdsl.operators.lowering import Lowering, new
from netdsl.operators.rules import Rules
from netdsl.operators.stepping import given_cache
from netdsl.shapes.dims import Dim, Shape, product

from ._base import BuiltIn, TokenArgs

HEADS, HEAD_DIM = 8, 64
CHUNK_SIZE = Int.field(
    64, "Positions computed together. It changes speed and memory only.", high=4096, sample=(1, 3)
)


class ScanArgs(TokenArgs):
    chunk_size: Field[int]
    #: `heads` and `head_dim`, of which either may follow from the other.
    head_count: Dim
    head_width: Dim


ScanRecord = TypeVar("ScanRecord", bound=ScanArgs)


class ChunkedScan(BuiltIn[ScanRecord]):
    ports = "x[B, T, D] -> out[B, T, D]"
    features = -1
    mixes = (-1,)

    def effective_arguments(self, a: ScanRecord) -> dict[str, object]:
        return {"heads": a.head_count, "head_dim": a.head_width}

    def macs(self, a: ScanRecord) -> Dim:
        # Every position meets each matrix and each convolution kernel once.
        per_position = sum(product(shape) for shape in self.weights(a).values() if len(shape) > 1)
        chunks = (a.T + a.chunk_size - 1) // a.chunk_size
        return product((a.B, a.T * per_position + self.scan_macs(a, chunks)))

    def scan_macs(self, a: ScanRecord, chunks: Dim) -> Dim:
        """The scan's multiply-adds for one example."""
        raise NotImplementedError

    def scan_sizes(self, a: ScanRecord, state_width: Dim) -> tuple[Dim, Dim, Dim]:
        """The elements of the heads' values, of the scores within chunks, and of the states between them.

        A scan makes many tensors of each size. How many it holds and saves is fitted to measurement.
        """
        chunks = product((a.B, a.head_count, (a.T + a.chunk_size - 1) // a.chunk_size))
        values = chunks * a.chunk_size
        return values * a.head_width, values * a.chunk_size, chunks * a.head_width * state_width

    def torch(self, a: ScanRecord) -> Lowering:
        raise NotImplementedError

    def cached(self, a: ScanRecord, time: Dim) -> Lowering:
        return given_cache(self.torch(a))


class Mamba2Args(ScanArgs):
    d_model = Size.field(INFERRED, "Width of the input and the output.", dim="D")
    _ = KEYWORD_ONLY
    d_state = Size.field(64, "Size of the state for each channel.")
    d_conv = Int.field(4, "Length of the causal convolution.", sample=(1,))
    expand = Int.field(2, "The inner width as a multiple of `d_model`.")
    heads = Size.field(HEADS, "Number of heads, each with its own decay.")
    head_dim = Size.field(HEAD_DIM, "Width of a head.")
    chunk_size = CHUNK_SIZE
    bias = Flag.field(False, "Give `in_proj` and `out_proj` a bias.")
    conv_bias = Flag.field(True, "Give the convolution a bias.")
    inner: Dim


class Mamba2(ChunkedScan[Mamba2Args]):
    """The Mamba-2 selective state-space layer.

    `in_proj` gives a gate `z`, a step `dt` for each head, and `x`, `b` and `c`, which pass through a causal
    convolution and SiLU. Each head runs `state = exp(-exp(A_log) * dt) * state + dt * outer(b, x)` and
    `y = c @ state + D * x`, and `out = out_proj(rms_norm(y * silu(z)))`.

    The inner width `E = expand * d_model` equals `heads * head_dim`. Where a default does not fit
    `d_model`, an omitted `heads` follows from `head_dim`, or else an omitted `head_dim` from `heads`.

    Parameters: `d_model * (3 * E + 2 * d_state + heads) + (E + 2 * d_state) * (d_conv + 1) + 3 * heads + E`
    with the default biases.
    """

    identity = "mamba2@1"
    examples = ("input: [B, T, 15]\nmamba2(d_state=7, heads=3, head_dim=10, chunk_size=4)",)

    def solve(self, a: Mamba2Args, rules: Rules) -> None:
        a.inner, a.head_count, a.head_width = a.expand * a.D, a.heads, a.head_dim
        message = "the inner width, expand * d_model, is {0}, which is not a multiple of {1}"
        default_fits = not isinstance(a.inner, int) or a.inner % HEAD_DIM == 0
        if not rules.given("heads") and (rules.given("head_dim") or default_fits):
            a.head_count = rules.quotient(a.inner, a.head_width, message, "head_dim")
            rules.prefer(a.head_count, HEADS)
        elif not rules.given("head_dim"):
            a.head_width = rules.quotient(a.inner, a.head_count, message, "heads")
            rules.prefer(a.head_width, HEAD_DIM)
        else:
            message = "expand * d_model is {0}, but heads * head_dim is {1}"
            rules.equal(a.inner, a.heads * a.head_dim, message, "heads")
        rules.infer("heads", a.head_count)
        rules.infer("head_dim", a.head_width)

    def weights(self, a: Mamba2Args) -> Weights:
        channels = a.inner + 2 * a.d_state
        return (
            dict.fromkeys(("dt_bias", "A_log", "D"), (a.head_count,))
            | linear_weights("in_proj", a.D, a.inner + channels + a.head_count, a.bias)
            | {"conv1d.weight": (channels, 1, a.d_conv)}
            | ({"conv1d.bias": (channels,)} if a.conv_bias else {})
            | {"norm.weight": (a.inner,)}
            | linear_weights("out_proj", a.inner, a.D, a.bias)
        )

    def scan_macs(self, a: Mamba2Args, chunks: Dim) -> Dim:
        state = a.inner * a.d_state
        within = chunks * a.chunk_size * (a.chunk_size * (a.d_state + a.inner) + 2 * state)
        return within + product((chunks + 1, chunks + 1, state))

    def memory(self, a: Mamba2Args) -> Memory:
        values, scores, states = self.scan_sizes(a, a.d_state)
        keys = product((a.B, a.T, a.d_state))
        saved = 11 * values + 5 * scores + 3 * states + 14 * keys
        return Memory(saved=saved, scratch=5 * values + 2 * scores + 4 * states + 7 * keys)

    def state_shapes(self, a: Mamba2Args) -> dict[str, Shape]:
        return {
            "scan": (a.B, a.head_count, a.d_state, a.head_width),
            "recent": (a.B, a.d_conv - 1, a.inner + 2 * a.d_state),
        }

    def torch(self, a: Mamba2Args) -> Lowering:
        return new(
            "impl/state_space.py:Mamba2",
            a.D,
            heads=a.head_count,
            head_dim=a.head_width,
            d_state=a.d_state,
            d_conv=a.d_conv,
            chunk_size=a.chunk_size,
            bias=a.bias,
            conv_bias=a.conv_bias,
        )


class GatedDeltaAttentionArgs(ScanArgs):
    heads = Size.field(REQUIRED, "Number of heads.")
    _ = KEYWORD_ONLY
    head_dim = Size.field(None, "Width of a head; `D / heads` if omitted.", sample=(7,))
    decay_kind = Choice.field("channel", "What has a decay of its own.", ("channel", "head"))
    gate_rank = Size.field(
        None,
        "Rank of the decay and gate projections; `head_dim` if omitted.",
        needs=when(decay_kind="channel"),
        sample=(2,),
    )
    conv_size = Int.field(4, "Length of the causal convolutions; 0 leaves them out.", low=0, sample=(0, 1))
    chunk_size = CHUNK_SIZE
    bias = Flag.field(False, "Give the query, key, value and output projections a bias.")
    eps = Float.field(1e-6, "Added to the mean square in the output norm.", above=0)
    #: `gate_rank`, or its default.
    rank: Dim


class GatedDeltaAttention(ChunkedScan[GatedDeltaAttentionArgs]):
    """Linear attention with the gated delta rule: Kimi Delta Attention, or Gated DeltaNet.

    `q`, `k` and `v` pass through causal convolutions and SiLU, and `q` and `k` are normalised. Each head
    decays its state, runs `state += beta * outer(k, v - k @ state)` and reads `q @ state`. The readings are
    RMS-normalised, gated and projected. With `decay_kind="channel"` (Kimi) every key channel has its own
    decay, and the decay and the sigmoid gate have low-rank projections. With `"head"` (Gated DeltaNet) a head
    has one decay, and the SiLU gate has a full projection.

    Parameters, with `E = heads * head_dim`: `4 * D * E + 3 * E * conv_size + D * heads + heads + head_dim`,
    plus `2 * gate_rank * (D + E) + E` for `"channel"` or `D * (E + heads) + heads` for `"head"`.
    """

    identity = "gated_delta_attention@1"
    examples = ("input: [B, T, 15]\ngated_delta_attention(3, chunk_size=4)",)

    def solve(self, a: GatedDeltaAttentionArgs, rules: Rules) -> None:
        a.head_count, message = a.heads, "{1} heads do not divide the width {0}"
        a.head_width = a.head_dim or rules.quotient(a.D, a.heads, message, "heads")
        a.rank = a.gate_rank or a.head_width

    def weights(self, a: GatedDeltaAttentionArgs) -> Weights:
        inner = a.head_count * a.head_width
        weights: Weights = {
            "A_log": (a.head_count,),
            "dt_bias": (a.head_count if a.decay_kind == "head" else inner,),
        }
        for name in "qkv":
            weights |= linear_weights(f"{name}_proj", a.D, inner, a.bias)
            if a.conv_size:
                weights[f"{name}_conv1d.weight"] = (inner, 1, a.conv_size)
        weights |= {"b_proj.weight": (a.head_count, a.D), "o_norm.weight": (a.head_width,)}
        weights |= linear_weights("o_proj", inner, a.D, a.bias)
        if a.decay_kind == "head":
            return weights | {"a_proj.weight": (a.head_count, a.D), "g_proj.weight": (inner, a.D)}
        for name in "fg":
            weights[f"{name}_a_proj.weight"] = (a.rank, a.D)
            weights[f"{name}_b_proj.weight"] = (inner, a.rank)
        return weights

    def scan_macs(self, a: GatedDeltaAttentionArgs, chunks: Dim) -> Dim:
        passes = 1 if a.decay_kind == "head" or a.head_width == 1 else (a.chunk_size - 1).bit_length()
        per_channel = (2 * passes + 1) * a.chunk_size + 3 * a.head_width
        return product((chunks, a.chunk_size, a.head_count, a.head_width, per_channel))

    def memory(self, a: GatedDeltaAttentionArgs) -> Memory:
        values, scores, states = self.scan_sizes(a, a.head_width)
        if a.decay_kind == "head":
            return Memory(saved=27 * values + 6 * scores + states, scratch=16 * values + 3 * scores + states)
        passes = (a.chunk_size - 1).bit_length()
        saved = (30 + 5 * passes) * values + 2 * scores + states
        return Memory(saved=saved, scratch=21 * values + 5 * scores + states)

    def state_shapes(self, a: GatedDeltaAttentionArgs) -> dict[str, Shape]:
        recent = (a.B, max(a.conv_size - 1, 0), 3 * a.head_count * a.head_width)
        return {"scan": (a.B, a.head_count, a.head_width, a.head_width), "recent": recent}

    def torch(self, a: GatedDeltaAttentionArgs) -> Lowering:
        options = {
            "heads": a.heads,
            "head_dim": a.head_width,
            "conv_size": a.conv_size,
            "chunk_size": a.chunk_size,
            "bias": a.bias,
            "eps": a.eps,
        }
        if a.decay_kind == "head":
            return new("impl/delta_rule.py:GatedDeltaNet", a.D, **options)
        return new("impl/delta_rule.py:KimiDeltaAttention", a.D, gate_rank=a.rank, **options)
