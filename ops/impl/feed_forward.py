from collections.abc import Callable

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

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.activation(self.gate(x)) * self.up(x))
        return out
