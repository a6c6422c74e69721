import torch
from torch import Tensor, nn


class FeatureScale(nn.Module):
    def __init__(self, width: int, init_value: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.init_value = init_value
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.init_value)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight
