import torch
from torch import Tensor, nn

# There, oneDNN works out the gradient of a dense window's weights more slowly with the channels last.
PREFERS_CHANNELS_FIRST = torch.backends.cpu.get_cpu_capability() == "AVX2"


def in_best_layout(x: Tensor, weight: Tensor, groups: int, stride: int) -> Tensor:
    if x.is_cpu and groups == 1:
        is_pointwise = weight.shape[2] * weight.shape[3] == 1
        if not is_pointwise and weight.numel() > x.numel():
            # The weights would have to change their layout too, on every call.
            return x.contiguous()
        if PREFERS_CHANNELS_FIRST and not (is_pointwise and stride == 1 and min(weight.shape[:2]) >= 16):
            return x
    return x.contiguous(memory_format=torch.channels_last)


class ChannelsLastConv2d(nn.Conv2d):
    """Puts the channels last in memory where that is faster. Later layers keep that order."""

    same_as = nn.Conv2d

    def forward(self, x: Tensor) -> Tensor:
        is_eager = type(x) is Tensor and not torch.compiler.is_compiling()
        return super().forward(in_best_layout(x, self.weight, self.groups, self.stride[0]) if is_eager else x)
