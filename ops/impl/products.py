import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

# `F.linear` calls MKL, which uses half the vector width on AMD's processors. Only those have SSE4a.
IS_AMD = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("sse4a", False)
PREFERS_CONVOLUTION = IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
FEWEST_ELEMENTS, NARROWEST = 2**15, 64


def suits_convolution(x: Tensor, weight: Tensor) -> bool:
    """oneDNN repacks the weights on every call, which takes enough rows to pay for."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
        return False
    if not isinstance(size := x.numel(), int):  # `torch.jit.trace` makes sizes tensors.
        return False
    # From 32 MiB on, each copy of the weights is also new memory from the system.
    rows = 128 if weight.numel() < 2**23 else 512
    is_large = min(weight.shape) >= NARROWEST and size >= max(
        FEWEST_ELEMENTS, rows * x.shape[-1], 2**25 // len(weight)
    )
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_large and is_float32 and x.is_cpu and bool(torch.backends.mkldnn.enabled)


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, or the same product as a 1 x 1 convolution where that is faster."""
    if not (PREFERS_CONVOLUTION and suits_convolution(x, weight)):
        return F.linear(x, weight, bias)
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    # The dilation changes nothing, except that torch then calls oneDNN on a single thread too.
    out = F.conv2d(image, weight[:, :, None, None], bias, dilation=(1, 2))
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class FastLinear(nn.Linear):
    same_as = nn.Linear

    def forward(self, x: Tensor) -> Tensor:
        # Small calls end here, at next to no cost over the parent's.
        is_plain = type(x) is not Tensor or is_dynamo_compiling() or not PREFERS_CONVOLUTION
        if is_plain or type(size := x.numel()) is not int or size < FEWEST_ELEMENTS:
            return F.linear(x, self.weight, self.bias)
        return fast_linear(x, self.weight, self.bias)
