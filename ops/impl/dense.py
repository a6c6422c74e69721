import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .spectral import leading_vector, spectral_normalize


class EqualizedLinear(nn.Linear):
    """Stores N(0, 1) weights and scales them by 1/sqrt(fan-in) on use."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias=bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.in_features**-0.5, self.bias)


class SpectralLinear(nn.Linear):
    """Divides its weight by the largest singular value on use."""

    weight_u: Tensor

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.register_buffer("weight_u", leading_vector(self.weight))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, spectral_normalize(self.weight, self.weight_u, self.training), self.bias)


class EqualizedSpectralLinear(SpectralLinear, EqualizedLinear):
    """Starts from N(0, 1) weights. Spectral normalisation cancels their 1/sqrt(fan-in) scale."""


@torch.fx.wrap
def integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Only the CPU has a kernel for this, and floats would not be exact."""
    dtype = torch.promote_types(a.dtype, b.dtype)  # A model takes int32 for an int64 input.
    return a.to(dtype) @ b.to(dtype) if a.is_meta else (a.to("cpu", dtype) @ b.to("cpu", dtype)).to(a.device)
