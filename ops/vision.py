"""Building blocks of image models."""

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, REQUIRED, Choice, Int, Size, Spatial, when
from netdsl.operators.declaration import Memory, Weights
from netdsl.operators.lowering import Lowering, new
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, product

from ._base import BuiltIn, ImageArgs
from ._spatial import AXIS_NAMES, compact, spatial_sizes

#: The keys of `activations` in vision.net.
ACTIVATIONS = (
    *("relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "leaky_relu"),
    *("elu", "mish", "hardswish", "relu6", "tanh"),
)


class PatchEmbedArgs(ImageArgs):
    dim = Size.field(INFERRED, "Width of a token.", dim="D")
    patch_size = Spatial.field(REQUIRED, "Size of a patch.")
    _ = KEYWORD_ONLY
    in_channels = Size.field(INFERRED, "Channels of the image.", dim="C")
    N: Dim
    patch: tuple[int, ...]


class PatchEmbed(BuiltIn[PatchEmbedArgs]):
    """Cuts an image into patches and projects each to a token.

    It is a convolution whose stride is its kernel, read row by row, so `N = (H / patch) * (W / patch)`. The
    patch must divide the image.

    Parameters: `D * C` times the patch's area, plus `D`.
    """

    identity = "patch_embed@1"
    ports = "x[B, C, H, W] -> out[B, N, D]"
    examples = ("input: [B, 3, H, W]\npatch_embed(7, 2)", "input: [B, 1, 10, 21]\npatch_embed(11, (2, 3))")
    works_on = "channels"
    features = -1

    def solve(self, a: PatchEmbedArgs, rules: Rules) -> None:
        a.patch = rules.per_axis("patch_size", 2)
        a.N = product(
            rules.quotient(size, patch, f"patches of {{1}} do not divide a {name} of {{0}}", "patch_size")
            for name, size, patch in zip(AXIS_NAMES[2], (a.H, a.W), a.patch, strict=True)
        )

    def weights(self, a: PatchEmbedArgs) -> Weights:
        return {"weight": (a.dim, a.C, *a.patch), "bias": (a.dim,)}

    def macs(self, a: PatchEmbedArgs) -> Dim:
        return product((*a.x.shape, a.dim))

    def torch(self, a: PatchEmbedArgs) -> Lowering:
        return new("impl/vision.py:PatchEmbed", a.C, a.dim, compact(a.patch))


class ResBlockArgs(ImageArgs):
    out_channels = Size.field(INFERRED, "Channels of the result.", dim="C_out")
    _ = KEYWORD_ONLY
    in_channels = Size.field(INFERRED, "Channels of the input.", dim="C_in")
    stride = Spatial.field(1, "How many times smaller the image becomes.", sample=(2,))
    kind = Choice.field("basic", "The branch's layout.", ("basic", "bottleneck"))
    bottleneck_ratio = Int.field(
        4,
        "How many times narrower a bottleneck is than its result.",
        needs=when(kind="bottleneck"),
        sample=(2,),
    )
    norm = Choice.field(
        "batch_norm",
        'The norm after each convolution. With "none" the convolutions have a bias.',
        ("batch_norm", "group_norm", "none"),
    )
    groups = Int.field(8, "The groups of each group norm.", needs=when(norm="group_norm"), sample=(2,))
    activation = Choice.field("relu", "The activation, within the branch and after the sum.", ACTIVATIONS)
    OH: Dim
    OW: Dim
    hidden: Dim


class ResBlock(BuiltIn[ResBlockArgs]):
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
    examples = (
        "input: [B, 3, H, W]\nresblock(16, stride=2)",
        'input: [B, 8, 5, 7]\nresblock(8, kind="bottleneck", norm="none")',
    )
    works_on = "channels"
    features = 1
    block = "vision.net:resblock"

    def solve(self, a: ResBlockArgs, rules: Rules) -> None:
        down, across = rules.per_axis("stride", 2)
        a.OH, a.OW = (a.H - 1) // down + 1, (a.W - 1) // across + 1
        a.hidden = a.out_channels
        if a.kind == "bottleneck":
            message = "{0} channels are too few for a bottleneck {1} times narrower"
            rules.at_least(a.out_channels, a.bottleneck_ratio, message, "bottleneck_ratio")
            a.hidden = a.out_channels // a.bottleneck_ratio
        if a.norm == "group_norm":
            rules.multiple(a.out_channels, a.groups, "{0} channels do not split into {1} groups", "groups")
            message = "the bottleneck's {0} channels do not split into {1} groups"
            rules.multiple(a.hidden, a.groups, message, "groups")


class SpatialAttentionArgs(ImageArgs):
    reduction = Int.field(8, "How many times narrower queries and keys are.", sample=(2,))
    key_channels: Dim


class SpatialAttention(BuiltIn[SpatialAttentionArgs]):
    """SAGAN's self-attention between all the positions of an image.

    `out = x + gamma * softmax(query(x) @ key(x).T) @ value(x)`, with unscaled scores. The three projections
    are 1x1 convolutions with biases; `query` and `key` have `C // reduction` channels. `gamma` starts at
    zero, so the layer starts as the identity.

    Parameters: `(C + 1) * (C + 2 * (C // reduction)) + 1`.
    """

    identity = "spatial_attention@1"
    ports = "x[B, C, H, W] -> out[B, C, H, W]"
    examples = ("input: [B, 24, H, W]\nspatial_attention()",)
    works_on = "channels"

    def solve(self, a: SpatialAttentionArgs, rules: Rules) -> None:
        rules.at_least(a.C, a.reduction, "{0} channels are too few to reduce {1} times", "reduction")
        a.key_channels = a.C // a.reduction

    def weights(self, a: SpatialAttentionArgs) -> Weights:
        weights: Weights = {"gamma": (1,)}
        for name, channels in (("query", a.key_channels), ("key", a.key_channels), ("value", a.C)):
            weights |= {f"{name}.weight": (channels, a.C, 1, 1), f"{name}.bias": (channels,)}
        return weights

    def macs(self, a: SpatialAttentionArgs) -> Dim:
        projections = a.C * (2 * a.key_channels + a.C)
        attention = a.H * a.W * (a.key_channels + a.C)
        return product((a.B, a.H, a.W, projections + attention))

    def memory(self, a: SpatialAttentionArgs) -> Memory:
        size, scores = product(a.x.shape), product((a.B, a.H, a.W, a.H, a.W))
        projected = size + product((2, a.B, a.key_channels, a.H, a.W))
        return Memory(
            saved=projected + size + scores, scratch=projected + 2 * scores - size, scratch_bytes=scores
        )

    def torch(self, a: SpatialAttentionArgs) -> Lowering:
        return new("impl/vision.py:SpatialAttention", a.C, a.key_channels)


class SqueezeExciteArgs(Args):
    reduction = Int.field(
        16,
        "How many times narrower the hidden layer is.",
        needs=("hidden to be omitted", lambda a: a.hidden is None),
        sample=(2,),
    )
    _ = KEYWORD_ONLY
    hidden = Size.field(None, "Width of the hidden layer, in place of `reduction`.", sample=(5,))
    activation = Choice.field("relu", "The hidden layer's activation.", ACTIVATIONS)
    gate = Choice.field("sigmoid", "What squashes the scales.", ("sigmoid", "hardsigmoid"))
    axes: int


class SqueezeExcite(BuiltIn[SqueezeExciteArgs]):
    """Rescales each channel by a gate computed from all the channels' means, on 1 to 3 spatial axes.

    `out = x * gate(up(activation(down(global_avg_pool(x)))))`, where `down` and `up` are linear layers with
    biases, and `hidden` is `max(1, C // reduction)` unless it is given.

    Parameters: `2 * C * hidden + hidden + C`.
    """

    identity = "squeeze_excite@1"
    ports = "x[B, C, ...] -> out[B, C, ...]"
    examples = ("input: [B, 12, H, W]\nsqueeze_excite(4)", "input: [B, 7, L]\nsqueeze_excite(hidden=3)")
    works_on = "channels"
    block = "vision.net:squeeze_excite"

    def solve(self, a: SqueezeExciteArgs, rules: Rules) -> None:
        a.axes = len(spatial_sizes(a.x, rules))
