import torch
import torch.nn.functional as F
from torch import Tensor


def power_step(matrix: Tensor, u: Tensor) -> Tensor:
    v = F.normalize(torch.mv(matrix.t(), u), dim=0)
    return F.normalize(torch.mv(matrix, v), dim=0)


def leading_vector(weight: Tensor, axis: int = 0) -> Tensor:
    """Estimates the first left singular vector of a weight whose rows lie along `axis`."""
    matrix = weight.detach().transpose(0, axis).flatten(1)
    u = torch.randn_like(matrix[:, 0])
    for _ in range(15):
        u = power_step(matrix, u)
    return u


def spectral_normalize(weight: Tensor, u: Tensor, update: bool, axis: int = 0) -> Tensor:
    """Divides a weight by its largest singular value. `update` first refines the estimate `u` in place."""
    matrix = weight.transpose(0, axis).flatten(1)
    if update:
        u = u.copy_(power_step(matrix.detach(), u))
    # The clone lets a second forward pass update `u` before this one's backward pass has run.
    sigma: Tensor = torch.linalg.vector_norm(torch.mv(matrix.t(), u.clone()))
    return weight / sigma
