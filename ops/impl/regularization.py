import torch
import torch.nn.functional as F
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


class Jitter(nn.Module):
    def __init__(self, amount: float) -> None:
        super().__init__()
        self.amount = amount

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.empty_like(x).uniform_(1 - self.amount, 1 + self.amount) if self.training else x


class MaskSpans(nn.Module):
    def __init__(self, p: float, length: int, min_spans: int, axis: int) -> None:
        super().__init__()
        self.p, self.length, self.min_spans, self.axis = p, length, min_spans, axis

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if not self.training:
            return x
        size = x.shape[self.axis]
        draws = torch.rand((x.shape[0], size), device=x.device)
        sizes = (torch.ones_like(draws, dtype=torch.bool) if mask is None else mask).sum(1, keepdim=True)
        counts = (self.p * sizes / self.length + torch.rand_like(draws[:1, :1])).long()
        counts = counts.clamp(min=self.min_spans).clamp(max=size // self.length)
        fits = torch.arange(size, device=x.device) + self.length <= sizes
        # The spans start at the lowest draws.
        starts = fits & (draws.where(fits, 2).argsort(1).argsort(1) < counts)
        begun = starts.cumsum(1)
        is_covered = begun > F.pad(begun, (self.length, 0))[:, :size]
        # With the batch and the axis last, the spans broadcast at any rank.
        moved = x.movedim((0, self.axis), (-2, -1))
        return moved.where(~is_covered, 0).movedim((-2, -1), (0, self.axis))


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
