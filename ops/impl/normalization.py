import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """Divides the last axis by its root mean square. The gain is `1 + weight` if zero-centred."""

    def __init__(self, width: int, eps: float = 1e-6, zero_centered: bool = False) -> None:
        super().__init__()
        self.width, self.eps, self.zero_centered = width, eps, zero_centered
        self.weight = nn.Parameter(torch.empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered else 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.weight)

    def normalize(self, x: Tensor, weight: Tensor) -> Tensor:
        weight = weight.to(x.dtype)
        if self.zero_centered:
            # Forming 1 + weight in half precision would round small weights away.
            normed = F.rms_norm(x, [self.width], eps=self.eps)
            return torch.addcmul(normed, normed, weight)
        return F.rms_norm(x, [self.width], weight, self.eps)


class AxisBatchNorm(nn.BatchNorm1d):
    """Batch normalisation at any rank, with the features on any axis."""

    def __init__(
        self,
        num_features: int,
        axis: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(self.axis, -1)
        return super().forward(x.flatten(0, -2)).reshape_as(x).movedim(-1, self.axis)


class UncountedBatchNorm(AxisBatchNorm):
    """Leaves `num_batches_tracked` as it is."""

    def forward(self, x: Tensor) -> Tensor:
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        normed = F.batch_norm(x.movedim(self.axis, 1), *tensors, self.training, self.momentum or 0, self.eps)
        return normed.movedim(1, self.axis)


def wide_norm(x: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """The Euclidean norm in at least float32, since it can overflow float16."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=dtype)
    return norm


def unit_length(x: Tensor, dim: int = -1, eps: float = 1e-6) -> Tensor:
    return (x / wide_norm(x, dim).clamp_min(eps)).to(x.dtype)


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Unlike torch's, it takes half precision on the CPU."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = F.pad(wide.movedim(1, -1).square(), (size // 2, (size - 1) // 2))
    return (x / (k + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)).pow(beta)).to(x.dtype)


def modulated_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Standardises the last axis, then applies the gain `1 + scale` and the offset `shift`."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


def adaptive_layer_norm(x: Tensor, params: Tensor, eps: float = 1e-5) -> Tensor:
    scale, shift = params.unsqueeze(1).chunk(2, dim=2)
    return modulated_norm(x, scale, shift, eps)


def adaptive_instance_norm(x: Tensor, params: Tensor, eps: float = 1e-5) -> Tensor:
    scale, shift = params.unsqueeze(2).chunk(2, dim=1)
    return modulated_norm(x.flatten(2), scale, shift, eps).reshape_as(x)


class AdaLNZero(nn.Module):
    """DiT's conditioned layer norm. It starts as a plain norm whose gate is closed."""

    def __init__(self, width: int, cond_width: int, eps: float = 1e-6, gate: bool = True) -> None:
        super().__init__()
        self.width, self.eps, self.gate = width, eps, gate
        self.proj = nn.Linear(cond_width, (3 if gate else 2) * width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.proj.weight)
        nn.init.zeros_(self.proj.bias)

    def forward(self, x: Tensor, cond: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        parts = self.proj(F.silu(cond)).unsqueeze(1).split(self.width, dim=2)
        out = modulated_norm(x, scale=parts[1], shift=parts[0], eps=self.eps)
        return (out, parts[2].expand_as(x)) if self.gate else out


class DynamicTanh(nn.Module):
    """`tanh(alpha * x)`, then a gain and a bias on the last axis if its width is given."""

    def __init__(self, width: int | None = None, init_alpha: float = 1.0) -> None:
        super().__init__()
        self.init_alpha = init_alpha
        self.alpha = nn.Parameter(torch.empty(1))
        self.weight = nn.Parameter(torch.empty(width)) if width else None
        self.bias = nn.Parameter(torch.empty(width)) if width else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.alpha, self.init_alpha), (self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.tanh(self.alpha * x)
        return x if self.weight is None or self.bias is None else torch.addcmul(self.bias, x, self.weight)


class GlobalResponseNorm(nn.Module):
    """ConvNeXt V2's normalisation: it scales each channel by its norm relative to the other channels'."""

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(channels))
        self.bias = nn.Parameter(torch.empty(channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        norms = wide_norm(x, (2, 3))
        response = (norms / (norms.mean(1, keepdim=True) + self.eps)).to(x.dtype)
        return torch.addcmul(self.bias.view(-1, 1, 1), x, 1 + self.weight.view(-1, 1, 1) * response)
