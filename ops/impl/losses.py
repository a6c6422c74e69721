import torch
import torch.nn.functional as F
from torch import Tensor


@torch.fx.wrap
def ctc_loss(
    log_probs: Tensor,
    labels: Tensor,
    steps: Tensor,
    counts: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """torch's own has no kernel for 16 bits, an empty batch or the meta device."""
    if log_probs.is_meta or log_probs.shape[1] == 0:
        losses = log_probs.sum((0, 2))
        return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()
    exact = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    loss = F.ctc_loss(exact, labels, steps, counts, blank, reduction, zero_infinity)
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(log_probs.dtype)


@torch.fx.wrap
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """torch's own refuses to run under autocast on a GPU."""
    if not torch.is_autocast_enabled("cuda"):
        return F.binary_cross_entropy(x, target, weight, reduction=reduction)
    with torch.autocast("cuda", enabled=False):
        weight = None if weight is None else weight.float()
        return F.binary_cross_entropy(x.float(), target.float(), weight, reduction=reduction)
