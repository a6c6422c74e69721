"""The line of an optimised model's constructor that applies recomputation to its plain layers."""

import os
from collections.abc import Collection
from importlib import import_module

from netdsl.codegen.library import Library
from netdsl.operators.lowering import Target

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
    folder = os.path.dirname(import_module("netdsl.ops").__file__ or "")
    apply = library.name("impl/recompute.py:apply_recompute", folder)
    names = [library.name(variant, folder) for variant in variants]
    return [f"{apply}(self, {', '.join(names)})"]
