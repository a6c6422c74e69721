from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn


class GatedFeedForward(nn.Module):
    def __init__(
        self, width: int, hidden: int, activation: Callable[[Tensor], Tensor], bias: bool = False
    ) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=bias)
        self.up = nn.Linear(width, hidden, bias=bias)
        self.down = nn.Linear(hidden, width, bias=bias)
        self.activation = activation

    def hidden(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = self.activation(gate)  # This frees the projection before the product is made.
        return gate * up

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.hidden(self.gate(x), self.up(x)))
        return out


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


class FeedForward(nn.Module):
    def __init__(
        self,
        width: int,
        hidden: int,
        activation: Callable[[Tensor], Tensor],
        bias: bool = True,
        dropout: float = 0.0,
        linear: Callable[..., nn.Module] = nn.Linear,
    ) -> None:
        super().__init__()
        self.up = linear(width, hidden, bias=bias)
        self.down = linear(hidden, width, bias=bias)
        self.activation, self.dropout = activation, dropout

    def hidden(self, up: Tensor) -> Tensor:
        return self.activation(up)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.hidden(self.up(x))
        out: Tensor = self.down(F.dropout(hidden, self.dropout, self.training) if self.dropout else hidden)
        return out
