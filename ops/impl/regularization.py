import torch
from torch import Tensor, nn


class DropPath(nn.Module):
    def __init__(self, drop_prob: float, scale_by_keep: bool = True) -> None:
        super().__init__()
        self.keep_prob = 1 - drop_prob
        self.scale = 1 / self.keep_prob if scale_by_keep and self.keep_prob > 0 else 1.0

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.keep_prob == 1:
            return x
        kept = torch.bernoulli(x.new_full((x.shape[0],), 1.0), self.keep_prob) * self.scale
        # With the batch last, one factor for each example broadcasts at any rank.
        return (x.movedim(0, -1) * kept).movedim(-1, 0)


class SampleNormal(nn.Module):
    def __init__(self, in_eval: bool = False) -> None:
        super().__init__()
        self.in_eval = in_eval

    def forward(self, mean: Tensor, log_var: Tensor) -> Tensor:
        if self.training or self.in_eval:
            return mean + torch.exp(0.5 * log_var) * torch.randn_like(mean)
        return mean


class IfTraining(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        # A copy, as the next layer may work in place.
        return (a if self.training else b).clone()


def also_run(x: Tensor, other: Tensor) -> Tensor:
    return x
