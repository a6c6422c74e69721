"""Chooses the variants of its layers that an optimised model gets."""

import os
from collections.abc import Collection
from importlib import import_module

from netdsl.codegen.library import Library
from netdsl.ir.nodes import Block
from netdsl.ir.walking import layers_in
from netdsl.operators.lowering import Target

_CHANNELS_LAST = "impl/channels_last.py:ChannelsLastConv2d"
#: The variants of the layers that can save a recipe in place of a tensor.
_READERS = {
    "impl/attention.py:Attention": "impl/recomputing_layers.py:RecomputingAttention",
    "impl/feed_forward.py:FeedForward": "impl/recomputing_layers.py:RecomputingFeedForward",
    "impl/feed_forward.py:GatedFeedForward": "impl/recomputing_layers.py:RecomputingGatedFeedForward",
    "impl/normalization.py:RMSNorm": "impl/recomputing_layers.py:RecomputingRMSNorm",
}
#: These only make recipes, so they are of no use alone.
_WRITERS = {
    "nn.LayerNorm": "impl/recomputing_layers.py:RecomputingLayerNorm",
    "impl/rotary.py:Rotary": "impl/recomputing_layers.py:RecomputingRotary",
}
#: The layers that are or hold an `nn.Linear`.
_PRODUCTS = (
    "nn.Linear",
    "impl/attention.py:Attention",
    "impl/feed_forward.py:FeedForward",
    "impl/feed_forward.py:GatedFeedForward",
    "impl/latent_attention.py:LatentAttention",
)


def recompute_lines(library: Library, targets: Collection[Target]) -> list[str]:
    """`targets` are the classes and functions that the network's layers use."""
    offered = _READERS | _WRITERS if any(plain in targets for plain in _READERS) else {}
    variants = [variant for plain, variant in offered.items() if plain in targets]
    if any(plain in targets for plain in _PRODUCTS):
        variants.append("impl/products.py:FastLinear")
    if not variants:
        return []
    apply = own_code(library, "impl/recompute.py:apply_recompute")
    names = [own_code(library, variant) for variant in variants]
    return [f"{apply}(self, {', '.join(names)})"]


def own_code(library: Library, target: str) -> str:
    """Copies a definition from the built-in operators' torch code, and gives its name."""
    return library.name(target, os.path.dirname(import_module("netdsl.ops").__file__ or ""))


def needless_variants(root: Block) -> set[Target]:
    """Putting the channels last costs a copy each way, which a single convolution does not earn back."""
    channels = {
        path: layer.input_types[0].shape[1]
        for path, layer in layers_in(root)
        if _CHANNELS_LAST in layer.operator.optimized.values()
    }
    # One that reads a single channel keeps its layout anyway.
    return {_CHANNELS_LAST} if sum(count != 1 for count in channels.values()) < 2 else set()
