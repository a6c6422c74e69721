from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.fx.wrap
def expert_loads(chosen: Tensor, experts: int) -> list[int]:
    """How many tokens go to each expert. Meta tensors hold no choices, so theirs are spread evenly."""
    if chosen.is_meta:
        return [len(range(expert, len(chosen), experts)) for expert in range(experts)]
    return chosen.new_zeros(experts).scatter_add(0, chosen, torch.ones_like(chosen)).tolist()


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

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of the chosen experts, both [tokens, top_k]."""
        scores = self.router(tokens)
        logits, chosen = scores.topk(self.top_k)
        if self.top_k == 1:
            # One renormalised score is a constant. This is 1 too, with the gradient of the log-score.
            log_score = F.logsigmoid(logits) if self.sigmoid else scores.log_softmax(-1).gather(-1, chosen)
            return (log_score - log_score.detach()).exp() * self.scale, chosen
        # A softmax of the chosen log-scores renormalises them, and cannot divide by zero.
        return (F.logsigmoid(logits) if self.sigmoid else logits).softmax(-1) * self.scale, chosen

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        weights, chosen = self.route(tokens)
        order = chosen.flatten().argsort()
        owners = order // self.top_k
        loads = expert_loads(chosen.flatten(), len(self.experts))
        batches = torch.split(tokens.index_select(0, owners), loads)
        results = torch.cat([expert(batches[i]) for i, expert in enumerate(self.experts)])
        results = results * weights.flatten()[order, None]
        return results.new_zeros(tokens.shape).index_add(0, owners, results).view_as(x)
