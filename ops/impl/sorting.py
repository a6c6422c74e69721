import torch
from torch import Tensor


def stable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The first `k` of a stable sort, without sorting the rest. `torch.topk` takes any of equal values."""
    rows = x.transpose(dim, -1)
    found, indices = rows.detach().topk(k, largest=largest)
    # The values that equal the last one give way to the earliest such values in the row.
    places = torch.arange(rows.shape[-1], dtype=torch.int32, device=x.device)
    earliest = places.where(rows == found[..., -1:], rows.shape[-1]).topk(k, largest=False)[1]
    indices = earliest.flip(-1).where(found == found[..., -1:], indices).sort()[0]
    values, order = rows.gather(-1, indices).sort(descending=largest, stable=True)
    return values.transpose(dim, -1), indices.gather(-1, order).transpose(dim, -1)
