from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.fx.wrap
def expert_loads(chosen: Tensor, experts: int) -> list[int]:
    """How many tokens go to each expert. Meta tensors hold no choices, so theirs are spread evenly."""
    if chosen.is_meta:
        return [len(range(expert, len(chosen), experts)) for expert in range(experts)]
    return chosen.new_zeros(experts).scatter_add(0, chosen, torch.ones_like(chosen)).tolist()


def best_experts(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of equal scores the first wins, which `topk` does not promise."""
    ordered, experts = scores.sort(descending=True, stable=True)
    return ordered[..., :count].contiguous(), experts[..., :count].contiguous()


class MixtureOfExperts(nn.Module):
    """Sorts the tokens by the experts that they chose, so that each expert runs once, on its own tokens."""

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        top_k: int,
        expert: Callable[..., nn.Module],
        activation: Callable[[Tensor], Tensor],
        bias: bool = True,
        sigmoid: bool = False,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(expert(width, hidden, activation, bias=bias) for _ in range(experts))
        self.top_k, self.sigmoid, self.scale = top_k, sigmoid, scale

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of the chosen experts, both [tokens, top_k]."""
        logits, chosen = best_experts(scores, self.top_k)
        if self.top_k == 1:
            # One renormalised score is a constant. This is 1 too, with the gradient of the log-score.
            log_score = F.logsigmoid(logits) if self.sigmoid else scores.log_softmax(-1).gather(-1, chosen)
            return (log_score - log_score.detach()).exp() * self.scale, chosen
        # A softmax of the chosen log-scores renormalises them, and cannot divide by zero.
        return (F.logsigmoid(logits) if self.sigmoid else logits).softmax(-1) * self.scale, chosen

    def forward(self, x: Tensor, return_logits: bool = False) -> Any:
        tokens = x.flatten(0, -2)
        weights, chosen = self.route(logits := self.router(tokens))
        order = chosen.flatten().argsort()
        # A lookup, as some engines cannot divide integers exactly.
        owners = torch.arange(tokens.shape[0], device=x.device)[:, None].expand_as(chosen).flatten()[order]
        loads = expert_loads(chosen.flatten(), len(self.experts))
        batches = torch.split(tokens.index_select(0, owners), loads)
        results = torch.cat([expert(batches[i]) for i, expert in enumerate(self.experts)])
        results = results * weights.flatten()[order, None]
        out = results.new_zeros(tokens.shape).index_add(0, owners, results).view_as(x)
        return (out, logits.view(x.shape[:-1] + logits.shape[1:])) if return_logits else out


class UnnormalizedExperts(MixtureOfExperts):
    """Weighs the chosen experts by their scores as they are, which need not sum to 1."""

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        logits, chosen = best_experts(scores, self.top_k)
        weights = logits.sigmoid() if self.sigmoid else scores.softmax(-1).gather(-1, chosen)
        return weights * self.scale, chosen


def balancing_loss(routers: list[Tensor], top_k: int, mask: Tensor | None = None) -> Tensor:
    """The experts' shares of the choices times their mean probabilities, over the tokens of all routers."""
    logits = torch.stack(routers)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    is_token = torch.ones_like(wide[..., :1], dtype=torch.bool)
    if mask is not None:
        is_token = is_token & mask[..., None]
    chances = wide.where(is_token, 0).softmax(-1)
    choices = torch.zeros_like(chances).scatter(-1, best_experts(wide, top_k)[1], 1.0)
    count = is_token.sum().clamp(min=1)
    shares, means = (x.where(is_token, 0).flatten(0, -2).sum(0) / count for x in (choices, chances))
    return ((shares * means).sum() * logits.shape[-1]).to(logits.dtype)
