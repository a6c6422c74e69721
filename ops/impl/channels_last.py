import torch
from torch import Tensor, nn

# There, oneDNN works out the gradient of a dense window's weights more slowly with the channels last.
PREFERS_CHANNELS_FIRST = torch.backends.cpu.get_cpu_capability() == "AVX2"


def in_best_layout(x: Tensor, weight: torch.Size, groups: int, stride: int) -> Tensor:
    is_pointwise = weight[2] * weight[3] == 1
    is_narrow = x.shape[3] < weight[3] + 2 * stride or (is_pointwise and x.shape[1] < 16)
    if x.is_cpu and (x.shape[1] == 1 or (stride > 1 and is_narrow)):
        # With the channels last, some of oneDNN's kernels get these wrong.
        return x.contiguous()
    if x.is_cpu and groups == 1:
        if not is_pointwise and weight.numel() > x.numel():
            # The weights would have to change their layout too, on every call.
            return x.contiguous()
        if PREFERS_CHANNELS_FIRST and not (is_pointwise and stride == 1 and min(weight[:2]) >= 16):
            return x
    return x.contiguous(memory_format=torch.channels_last)


class ChannelsLastConv2d(nn.Conv2d):
    """Puts the channels last in memory where that is faster. Later layers keep that order."""

    same_as = nn.Conv2d

    def forward(self, x: Tensor) -> Tensor:
        is_eager = type(x) is Tensor and not torch.compiler.is_compiling()
        # Reading `self.weight` would advance a parametrization such as the spectral norm.
        weight = torch.Size((self.out_channels, self.in_channels // self.groups, *self.kernel_size))
        return super().forward(in_best_layout(x, weight, self.groups, max(self.stride)) if is_eager else x)
