import torch
from torch import Tensor, nn


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


class LastAxisPReLU(nn.PReLU):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, -1)).transpose(1, -1)


class Snake(nn.Module):
    """`trailing` is the number of axes after the one that holds the channels."""

    def __init__(self, channels: int = 1, trailing: int = 0, alpha: float = 1.0, eps: float = 1e-9) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(channels))
        self.alpha_shape = (channels, *[1] * trailing)
        self.init_alpha = alpha
        self.eps = eps
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha, self.init_alpha)

    def forward(self, x: Tensor) -> Tensor:
        alpha = self.alpha.view(self.alpha_shape)
        return torch.addcmul(x, torch.sin(alpha * x).square(), (alpha + self.eps).reciprocal())


class LearnedScale(nn.Module):
    def __init__(self, width: int = 1, init_value: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.init_value = init_value
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.init_value)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight
