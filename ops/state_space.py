"""Causal sequence layers with a state of fixed size, computed a chunk of positions at a time."""

from netdsl.operators import (
    INFERRED,
    KEYWORD_ONLY,
    REQUIRED,
    Args,
    Choice,
    Dim,
    Flag,
    Float,
    Int,
    Lowering,
    Operator,
    Rules,
    Shape,
    Size,
    Weights,
    linear_weights,
    new,
    product,
)
from netdsl.operators.declaration import Memory
from netdsl.operators.stepping import given_cache

HEADS, HEAD_DIM = 8, 64
CHUNK_SIZE = Int(
    "chunk_size",
    64,
    "Positions computed together. It changes speed and memory only.",
    high=4096,
    sample=(1, 3),
)


class ChunkedScan(Operator):
    ports = "x[B, T, D] -> out[B, T, D]"
    features = -1
    mixes = (-1,)

    def macs(self, a: Args) -> Dim:
        # Every position meets each matrix and each convolution kernel once.
        per_position = sum(product(shape) for shape in self.weights(a).values() if len(shape) > 1)
        chunks = (a.T + a.chunk_size - 1) // a.chunk_size
        return product((a.B, a.T * per_position + self.scan_macs(a, chunks)))

    def scan_macs(self, a: Args, chunks: Dim) -> Dim:
        """The scan's multiply-adds for one example."""
        raise NotImplementedError

    def scan_sizes(self, a: Args, state_width: Dim) -> tuple[Dim, Dim, Dim]:
        """The elements of the heads' values, of the scores within chunks, and of the states between them.

        A scan makes many tensors of each size. How many it holds and saves is fitted to measurement.
        """
        chunks = product((a.B, a.heads, (a.T + a.chunk_size - 1) // a.chunk_size))
        values = chunks * a.chunk_size
        return values * a.head_dim, values * a.chunk_size, chunks * a.head_dim * state_width

    def torch(self, a: Args) -> Lowering:
        raise NotImplementedError

    def cached(self, a: Args, time: Dim) -> Lowering:
        return given_cache(self.torch(a))


class Mamba2(ChunkedScan):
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
    arguments = (
        Size("d_model", INFERRED, "Width of the input and the output.", dim="D"),
        KEYWORD_ONLY,
        Size("d_state", 64, "Size of the state for each channel."),
        Int("d_conv", 4, "Length of the causal convolution.", sample=(1,)),
        Int("expand", 2, "The inner width as a multiple of `d_model`."),
        Size("heads", HEADS, "Number of heads, each with its own decay."),
        Size("head_dim", HEAD_DIM, "Width of a head."),
        CHUNK_SIZE,
        Flag("bias", False, "Give `in_proj` and `out_proj` a bias."),
        Flag("conv_bias", True, "Give the convolution a bias."),
    )
    examples = ("input: [B, T, 15]\nmamba2(d_state=7, heads=3, head_dim=10, chunk_size=4)",)

    def solve(self, a: Args, rules: Rules) -> None:
        a.inner = a.expand * a.D
        message = "the inner width, expand * d_model, is {0}, which is not a multiple of {1}"
        default_fits = not isinstance(a.inner, int) or a.inner % HEAD_DIM == 0
        if not rules.given("heads") and (rules.given("head_dim") or default_fits):
            a.heads = rules.quotient(a.inner, a.head_dim, message, "head_dim")
            rules.prefer(a.heads, HEADS)
        elif not rules.given("head_dim"):
            a.head_dim = rules.quotient(a.inner, a.heads, message, "heads")
            rules.prefer(a.head_dim, HEAD_DIM)
        else:
            message = "expand * d_model is {0}, but heads * head_dim is {1}"
            rules.equal(a.inner, a.heads * a.head_dim, message, "heads")

    def weights(self, a: Args) -> Weights:
        channels = a.inner + 2 * a.d_state
        return (
            dict.fromkeys(("dt_bias", "A_log", "D"), (a.heads,))
            | linear_weights("in_proj", a.D, a.inner + channels + a.heads, a.bias)
            | {"conv1d.weight": (channels, 1, a.d_conv)}
            | ({"conv1d.bias": (channels,)} if a.conv_bias else {})
            | {"norm.weight": (a.inner,)}
            | linear_weights("out_proj", a.inner, a.D, a.bias)
        )

    def scan_macs(self, a: Args, chunks: Dim) -> Dim:
        state = a.inner * a.d_state
        within: Dim = chunks * a.chunk_size * (a.chunk_size * (a.d_state + a.inner) + 2 * state)
        return within + product((chunks + 1, chunks + 1, state))

    def memory(self, a: Args) -> Memory:
        values, scores, states = self.scan_sizes(a, a.d_state)
        keys = product((a.B, a.T, a.d_state))
        saved = 11 * values + 5 * scores + 3 * states + 14 * keys
        return Memory(saved=saved, scratch=5 * values + 2 * scores + 4 * states + 7 * keys)

    def state_shapes(self, a: Args) -> dict[str, Shape]:
        return {
            "scan": (a.B, a.heads, a.d_state, a.head_dim),
            "recent": (a.B, a.d_conv - 1, a.inner + 2 * a.d_state),
        }

    def torch(self, a: Args) -> Lowering:
        options = {
            name: getattr(a, name) for name in ("d_state", "d_conv", "chunk_size", "bias", "conv_bias")
        }
        return new("impl/state_space.py:Mamba2", a.D, heads=a.heads, head_dim=a.head_dim, **options)


class GatedDeltaAttention(ChunkedScan):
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
    arguments = (
        Size("heads", REQUIRED, "Number of heads."),
        KEYWORD_ONLY,
        Size("head_dim", None, "Width of a head; `D / heads` if omitted.", sample=(7,)),
        Choice("decay_kind", "channel", "What has a decay of its own.", ("channel", "head")),
        Size(
            "gate_rank",
            None,
            "Rank of the decay and gate projections; `head_dim` if omitted.",
            needs=('decay_kind="channel"', lambda a: a.decay_kind == "channel"),
            sample=(2,),
        ),
        Int("conv_size", 4, "Length of the causal convolutions; 0 leaves them out.", low=0, sample=(0, 1)),
        CHUNK_SIZE,
        Flag("bias", False, "Give the query, key, value and output projections a bias."),
        Float("eps", 1e-6, "Added to the mean square in the output norm.", above=0),
    )
    examples = ("input: [B, T, 15]\ngated_delta_attention(3, chunk_size=4)",)

    def solve(self, a: Args, rules: Rules) -> None:
        if a.head_dim is None:
            a.head_dim = rules.quotient(a.D, a.heads, "{1} heads do not divide the width {0}", "heads")
        if a.gate_rank is None:
            a.gate_rank = a.head_dim

    def weights(self, a: Args) -> Weights:
        inner = a.heads * a.head_dim
        weights: Weights = {"A_log": (a.heads,), "dt_bias": (a.heads if a.decay_kind == "head" else inner,)}
        for name in "qkv":
            weights |= linear_weights(f"{name}_proj", a.D, inner, a.bias)
            if a.conv_size:
                weights[f"{name}_conv1d.weight"] = (inner, 1, a.conv_size)
        weights |= {"b_proj.weight": (a.heads, a.D), "o_norm.weight": (a.head_dim,)}
        weights |= linear_weights("o_proj", inner, a.D, a.bias)
        if a.decay_kind == "head":
            return weights | {"a_proj.weight": (a.heads, a.D), "g_proj.weight": (inner, a.D)}
        for name in "fg":
            weights[f"{name}_a_proj.weight"] = (a.gate_rank, a.D)
            weights[f"{name}_b_proj.weight"] = (inner, a.gate_rank)
        return weights

    def scan_macs(self, a: Args, chunks: Dim) -> Dim:
        passes = 1 if a.decay_kind == "head" or a.head_dim == 1 else (a.chunk_size - 1).bit_length()
        per_channel = (2 * passes + 1) * a.chunk_size + 3 * a.head_dim
        return product((chunks, a.chunk_size, a.heads, a.head_dim, per_channel))

    def memory(self, a: Args) -> Memory:
        values, scores, states = self.scan_sizes(a, a.head_dim)
        if a.decay_kind == "head":
            return Memory(saved=27 * values + 6 * scores + states, scratch=16 * values + 3 * scores + states)
        passes = (a.chunk_size - 1).bit_length()
        saved = (30 + 5 * passes) * values + 2 * scores + states
        return Memory(saved=saved, scratch=21 * values + 5 * scores + states)

    def state_shapes(self, a: Args) -> dict[str, Shape]:
        recent = (a.B, max(a.conv_size - 1, 0), 3 * a.heads * a.head_dim)
        return {"scan": (a.B, a.heads, a.head_dim, a.head_dim), "recent": recent}

    def torch(self, a: Args) -> Lowering:
        options = {
            name: getattr(a, name) for name in ("heads", "head_dim", "conv_size", "chunk_size", "bias", "eps")
        }
        if a.decay_kind == "head":
            return new("impl/delta_rule.py:GatedDeltaNet", a.D, **options)
        return new("impl/delta_rule.py:KimiDeltaAttention", a.D, gate_rank=a.gate_rank, **options)
