import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PatchEmbed(nn.Conv2d):
    """Projects each patch of an image to one token, row by row."""

    def __init__(self, in_channels: int, width: int, patch_size: int | tuple[int, int]) -> None:
        super().__init__(in_channels, width, patch_size, stride=patch_size)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).flatten(2).transpose(1, 2)


class SpatialAttention(nn.Module):
    """SAGAN's residual self-attention between the positions of an image."""

    def __init__(self, channels: int, key_channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(channels, key_channels, 1)
        self.key = nn.Conv2d(channels, key_channels, 1)
        self.value = nn.Conv2d(channels, channels, 1)
        self.gamma = nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gamma)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            conv(x).flatten(2).transpose(1, 2).unsqueeze(1) for conv in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v, scale=1.0).squeeze(1)
        return x + self.gamma * attended.transpose(1, 2).reshape_as(x)
