"""The yardstick: networks as an experienced user writes them in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


MLP_NET = "input: [B, 64]\nlinear(128)\nrelu()\nlinear(128)\nrelu()\nlinear(10)"


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        parts = self.qkv(self.norm1(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, vocab: int = 50257, width: int = 768, layers: int = 12, heads: int = 12) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(1024, width)
        self.layers = nn.Sequential(*(DecoderLayer(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.head(self.norm(self.layers(x)))


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *conv_norm(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *conv_norm(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, stride)) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        out = self.body(x)
        out += x if self.shortcut is None else self.shortcut(x)
        return F.relu(out, inplace=True)


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


class ClipLayer(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm1 = nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm2 = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        q, k, v = (
            layer(h).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.up(self.norm2(x))
        return x + self.down(h * torch.sigmoid(1.702 * h))


class Clip(nn.Module):
    """ViT-B/32."""

    def __init__(self, layers: int = 12, vocab: int = 49408) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 768, 32, 32, bias=False)
        self.cls, self.grid = (nn.Parameter(0.02 * torch.randn(shape)) for shape in ((768,), (50, 768)))
        self.vision = nn.Sequential(nn.LayerNorm(768), *(ClipLayer(768, 12, False) for _ in range(layers)))
        self.seen = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 512, bias=False))
        self.tokens, self.positions = nn.Embedding(vocab, 512), nn.Embedding(77, 512)
        self.text = nn.Sequential(*(ClipLayer(512, 8, True) for _ in range(layers)))
        self.said = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 512, bias=False))
        self.scale = nn.Parameter(torch.tensor(2.6592))

    def forward(self, image: Tensor, ids: Tensor) -> dict[str, Tensor]:
        pairs = torch.arange(len(ids))
        patches = self.patches(image).flatten(2).transpose(1, 2)
        h = self.vision(torch.cat([self.cls.expand(len(image), 1, -1), patches], dim=1) + self.grid)
        seen = F.normalize(self.seen(h[:, 0]), dim=-1)
        h = self.text(self.tokens(ids) + self.positions(torch.arange(ids.shape[1])))
        said = F.normalize(self.said(h[pairs, ids.argmax(1)]), dim=-1)
        logits = seen @ said.T * self.scale.exp()
        return {
            "logits": logits,
            "loss": (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2,
        }


class GraphConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.bias = nn.Linear(inputs, outputs, bias=False), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, scale: Tensor, source: Tensor, target: Tensor) -> Tensor:
        h = self.linear(x) * scale
        return h.index_add(0, target, h[source]) * scale + self.bias


class GCN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GraphConv(1433, 16), GraphConv(16, 7)

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        scale = x.new_ones(len(x)).index_add(0, target, x.new_ones(len(target))).rsqrt()[:, None]
        h = F.dropout(self.first(x, scale, source, target).relu(), 0.5, self.training)
        return self.second(h, scale, source, target)


class SpectralConv(nn.Module):
    """With complex weights, as in the paper's code. They are stored as pairs, so that the counts agree."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        self.low, self.high = (
            nn.Parameter(torch.rand(width, width, modes, modes, 2) / width**2) for _ in "ab"
        )

    def forward(self, x: Tensor) -> Tensor:
        spectrum, modes = torch.fft.rfft2(x), self.modes
        mixed = torch.zeros_like(spectrum)
        for rows, weight in ((slice(modes), self.low), (slice(-modes, None), self.high)):
            part = spectrum[:, :, rows, :modes]
            mixed[:, :, rows, :modes] = torch.einsum("bihw,iohw->bohw", part, torch.view_as_complex(weight))
        return torch.fft.irfft2(mixed, x.shape[2:])


class FNO(nn.Module):
    def __init__(self, width: int = 32, modes: int = 12, layers: int = 4) -> None:
        super().__init__()
        self.lift, self.project = nn.Conv2d(3, width, 1), nn.Conv2d(width, 1, 1)
        self.spectral = nn.ModuleList(SpectralConv(width, modes) for _ in range(layers))
        self.local = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        x = self.lift(x)
        for spectral, local in zip(self.spectral, self.local, strict=True):
            x = F.gelu(spectral(x) + local(x))
        return self.project(x)
