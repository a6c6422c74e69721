import torch.nn.functional as F
from torch import Tensor, nn


class SamePad(nn.Module):
    """Pads each spatial axis just enough for a sliding window to fit ceil(size / stride) times."""

    def __init__(self, spans: tuple[int, ...], strides: tuple[int, ...], mode: str = "constant") -> None:
        super().__init__()
        self.spans, self.strides, self.mode = spans, strides, mode

    def forward(self, x: Tensor) -> Tensor:
        padding: list[int] = []
        for axis, (span, stride) in enumerate(zip(self.spans, self.strides, strict=True), start=2):
            total = span - 1 - (x.size(axis) - 1) % stride
            if span < stride:
                # The last window may end early. This is max(total, 0) in a form that can be traced.
                total = (total + abs(total)) // 2
            padding = [total // 2, total - total // 2, *padding]
        return F.pad(x, padding, mode=self.mode)
