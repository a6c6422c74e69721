import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Hopfield(nn.Module):
    def __init__(
        self, width: int, patterns: int, beta: float = 1.0, steps: int = 1, normalize: bool = True
    ) -> None:
        super().__init__()
        self.stored = nn.Parameter(torch.empty(patterns, width))
        self.width, self.beta, self.steps, self.normalize = width, beta, steps, normalize
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.stored, std=self.width**-0.5)

    def comparable(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, (self.width,)) if self.normalize else x

    def forward(self, x: Tensor) -> Tensor:
        keys = self.comparable(self.stored) * self.beta
        for _ in range(self.steps):
            x = F.linear(self.comparable(x), keys).softmax(-1) @ self.stored
        return x
