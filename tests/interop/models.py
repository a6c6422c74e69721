"""A CNN and a language model, each with `init=`, a frozen weight and requirements, and inputs for them."""

from typing import NamedTuple

import torch

import netdsl

CNN = """
input image: [B, 3, H, W]
output: [B, 5]

def block(x):
    conv(8, 3, padding=1, bias=False, name="conv")
    return relu(x + batch_norm(init={"weight": 0.5}, name="norm"))

pixel_unshuffle(2)
conv(8, 3, name="stem", trainable={"bias": False})
for _ in range(2):
    block(name="blocks")
global_avg_pool()
linear(name="head", init={"bias": 0.25})
"""
LANGUAGE_MODEL = """
input ids: int64[B, T]
output: [B, T, 50]

def block(x):
    h = layer_norm(x, init={"weight": 0.5}, name="norm")
    x = x + attention(h, 4, kv_heads=2, causal=True, rope=True, name="attn")
    return x + swiglu(rms_norm(x), 24, name="mlp")

embedding(50, 16, name="embed")
pos_embed(32, name="stem", trainable=False)
for _ in range(2):
    block(name="blocks")
linear(tie="embed", name="head", init={"bias": 0.25})
"""


class Case(NamedTuple):
    source: str
    #: The least input that the model takes, and two others.
    shapes: list[tuple[int, ...]]
    #: Shapes that break a requirement.
    refused: list[tuple[int, ...]]
    #: Layers for LoRA.
    adapted: list[str]

    def build(self, seed=0, **options):
        torch.manual_seed(seed)
        return netdsl.loads(self.source).build(**options).eval()

    def input(self, shape=None):
        shape, generator = shape or self.shapes[1], torch.Generator().manual_seed(1)
        if "int64" in self.source:
            return torch.randint(50, shape, generator=generator)
        return torch.randn(shape, generator=generator)

    def inputs(self):
        return [self.input(shape) for shape in self.shapes]


CASES = {
    "cnn": Case(CNN, [(1, 3, 6, 6), (2, 3, 10, 12), (3, 3, 16, 8)], [(2, 3, 9, 8), (2, 3, 4, 8)], ["conv"]),
    "language model": Case(LANGUAGE_MODEL, [(1, 1), (2, 7), (3, 32)], [(2, 33)], ["q_proj", "v_proj"]),
}
