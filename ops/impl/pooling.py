import torch
from torch import Tensor, nn


class WideAvgPool3d(nn.AvgPool3d):
    """Averages in at least float32, since torch has no half-precision kernel for this on the CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


class InteriorAverage(nn.Module):
    """Pads with zeros and averages, but counts only the positions that came from the input."""

    def __init__(self, pad: nn.Module, pool: nn.Module) -> None:
        super().__init__()
        self.pad, self.pool = pad, pool

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.pool(self.pad(x)) / self.pool(self.pad(torch.ones_like(x[:1, :1])))
        return out
