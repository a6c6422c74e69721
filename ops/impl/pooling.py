import torch
from torch import Tensor, nn


class InteriorAverage(nn.Module):
    """Pads with zeros and averages, but counts only the positions that came from the input."""

    def __init__(self, pad: nn.Module, pool: nn.Module) -> None:
        super().__init__()
        self.pad, self.pool = pad, pool

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.pool(self.pad(x)) / self.pool(self.pad(torch.ones_like(x[:1, :1])))
        return out
