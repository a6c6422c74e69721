"""Building blocks of image models."""

from netdsl.operators import (
    INFERRED,
    KEYWORD_ONLY,
    REQUIRED,
    Args,
    Choice,
    Dim,
    Int,
    Lowering,
    Operator,
    Rules,
    Size,
    Spatial,
    Weights,
    new,
    product,
)
from netdsl.operators.declaration import Memory

from ._spatial import AXIS_NAMES, compact, spatial_sizes

ACTIVATIONS = (
    "relu",
    "gelu",
    "gelu_tanh",
    "quick_gelu",
    "silu",
    "leaky_relu",
    "elu",
    "mish",
    "hardswish",
    "relu6",
    "tanh",
)


class PatchEmbed(Operator):
    """Cuts an image into patches and projects each to a token.

    It is a convolution whose stride is its kernel, read row by row, so `N = (H / patch) * (W / patch)`. The
    patch must divide the image.

    Parameters: `D * C` times the patch's area, plus `D`.
    """

    identity = "patch_embed@1"
    ports = "x[B, C, H, W] -> out[B, N, D]"
    arguments = (
        Size("dim", INFERRED, "Width of a token.", dim="D"),
        Spatial("patch_size", REQUIRED, "Size of a patch."),
        KEYWORD_ONLY,
        Size("in_channels", INFERRED, "Channels of the image.", dim="C"),
    )
    examples = ("input: [B, 3, H, W]\npatch_embed(7, 2)", "input: [B, 1, 10, 21]\npatch_embed(11, (2, 3))")
    works_on = "channels"
    features = -1

    def solve(self, a: Args, rules: Rules) -> None:
        a.patch = rules.per_axis("patch_size", 2)
        a.N = product(
            rules.quotient(size, patch, f"patches of {{1}} do not divide a {name} of {{0}}", "patch_size")
            for name, size, patch in zip(AXIS_NAMES[2], (a.H, a.W), a.patch, strict=True)
        )

    def weights(self, a: Args) -> Weights:
        return {"weight": (a.D, a.C, *a.patch), "bias": (a.D,)}

    def macs(self, a: Args) -> Dim:
        return product((*a.x.shape, a.D))

    def torch(self, a: Args) -> Lowering:
        return new("impl/vision.py:PatchEmbed", a.C, a.D, compact(a.patch))


class ResBlock(Operator):
    """One of ResNet's residual blocks.

    `out = activation(branch(x) + shortcut(x))`. A basic branch is two 3x3 convolutions, `conv1` and `conv2`.
    A bottleneck is a 1x1, a 3x3 and a 1x1, with `C_out // bottleneck_ratio` channels between them. The first
    3x3 has the stride, so a size `n` becomes `ceil(n / stride)`. The shortcut is a 1x1 convolution if the
    stride or the channels change, and otherwise the input. A norm follows every convolution.

    Parameters: `9 * C_out * (C_in + C_out) + 4 * C_out` for a basic block with norms, plus
    `C_out * (C_in + 2)` for its shortcut.
    """

    identity = "resblock@1"
    ports = "x[B, C_in, H, W] -> out[B, C_out, OH, OW]"
    arguments = (
        Size("out_channels", INFERRED, "Channels of the result.", dim="C_out"),
        KEYWORD_ONLY,
        Size("in_channels", INFERRED, "Channels of the input.", dim="C_in"),
        Spatial("stride", 1, "How many times smaller the image becomes.", sample=(2,)),
        Choice("kind", "basic", "The branch's layout.", ("basic", "bottleneck")),
        Int(
            "bottleneck_ratio",
            4,
            "How many times narrower a bottleneck is than its result.",
            needs=('kind="bottleneck"', lambda a: a.kind == "bottleneck"),
            sample=(2,),
        ),
        Choice(
            "norm",
            "batch_norm",
            'The norm after each convolution. With "none" the convolutions have a bias.',
            ("batch_norm", "group_norm", "none"),
        ),
        Int(
            "groups",
            8,
            "The groups of each group norm.",
            needs=('norm="group_norm"', lambda a: a.norm == "group_norm"),
            sample=(2,),
        ),
        Choice("activation", "relu", "The activation, within the branch and after the sum.", ACTIVATIONS),
    )
    examples = (
        "input: [B, 3, H, W]\nresblock(16, stride=2)",
        'input: [B, 8, 5, 7]\nresblock(8, kind="bottleneck", norm="none")',
    )
    works_on = "channels"
    features = 1
    block = "vision.net:resblock"

    def solve(self, a: Args, rules: Rules) -> None:
        down, across = rules.per_axis("stride", 2)
        a.stride = compact((down, across))
        a.OH, a.OW = (a.H - 1) // down + 1, (a.W - 1) // across + 1
        a.hidden = a.C_out
        if a.kind == "bottleneck":
            message = "{0} channels are too few for a bottleneck {1} times narrower"
            rules.at_least(a.C_out, a.bottleneck_ratio, message, "bottleneck_ratio")
            a.hidden = a.C_out // a.bottleneck_ratio
        if a.norm == "group_norm":
            rules.multiple(a.C_out, a.groups, "{0} channels do not split into {1} groups", "groups")
            message = "the bottleneck's {0} channels do not split into {1} groups"
            rules.multiple(a.hidden, a.groups, message, "groups")


class SpatialAttention(Operator):
    """SAGAN's self-attention between all the positions of an image.

    `out = x + gamma * softmax(query(x) @ key(x).T) @ value(x)`, with unscaled scores. The three projections
    are 1x1 convolutions with biases; `query` and `key` have `C // reduction` channels. `gamma` starts at
    zero, so the layer starts as the identity.

    Parameters: `(C + 1) * (C + 2 * (C // reduction)) + 1`.
    """

    identity = "spatial_attention@1"
    ports = "x[B, C, H, W] -> out[B, C, H, W]"
    arguments = (Int("reduction", 8, "How many times narrower queries and keys are.", sample=(2,)),)
    examples = ("input: [B, 24, H, W]\nspatial_attention()",)
    works_on = "channels"

    def solve(self, a: Args, rules: Rules) -> None:
        rules.at_least(a.C, a.reduction, "{0} channels are too few to reduce {1} times", "reduction")
        a.key_channels = a.C // a.reduction

    def weights(self, a: Args) -> Weights:
        weights: Weights = {"gamma": (1,)}
        for name, channels in (("query", a.key_channels), ("key", a.key_channels), ("value", a.C)):
            weights |= {f"{name}.weight": (channels, a.C, 1, 1), f"{name}.bias": (channels,)}
        return weights

    def macs(self, a: Args) -> Dim:
        projections = a.C * (2 * a.key_channels + a.C)
        attention = a.H * a.W * (a.key_channels + a.C)
        return product((a.B, a.H, a.W, projections + attention))

    def memory(self, a: Args) -> Memory:
        size, scores = product(a.x.shape), product((a.B, a.H, a.W, a.H, a.W))
        projected = size + product((2, a.B, a.key_channels, a.H, a.W))
        return Memory(
            saved=projected + size + scores, scratch=projected + 2 * scores - size, scratch_bytes=scores
        )

    def torch(self, a: Args) -> Lowering:
        return new("impl/vision.py:SpatialAttention", a.C, a.key_channels)


class SqueezeExcite(Operator):
    """Rescales each channel by a gate computed from all the channels' means, on 1 to 3 spatial axes.

    `out = x * gate(up(activation(down(global_avg_pool(x)))))`, where `down` and `up` are linear layers with
    biases, and `hidden` is `max(1, C // reduction)` unless it is given.

    Parameters: `2 * C * hidden + hidden + C`.
    """

    identity = "squeeze_excite@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    arguments = (
        Int(
            "reduction",
            16,
            "How many times narrower the hidden layer is.",
            needs=("hidden to be omitted", lambda a: a.hidden is None),
            sample=(2,),
        ),
        KEYWORD_ONLY,
        Size("hidden", None, "Width of the hidden layer, in place of `reduction`.", sample=(5,)),
        Choice("activation", "relu", "The hidden layer's activation.", ACTIVATIONS),
        Choice("gate", "sigmoid", "What squashes the scales.", ("sigmoid", "hardsigmoid")),
    )
    examples = ("input: [B, 12, H, W]\nsqueeze_excite(4)", "input: [B, 7, L]\nsqueeze_excite(hidden=3)")
    works_on = "channels"
    block = "vision.net:squeeze_excite"

    def solve(self, a: Args, rules: Rules) -> None:
        a.axes = len(spatial_sizes(a.x, rules))
