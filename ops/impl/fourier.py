import torch
import torch.nn.functional as F
from torch import Tensor


def real_fft(
    x: Tensor, axes: tuple[int, ...], lengths: tuple[int, ...] | None = None, norm: str = "backward"
) -> tuple[Tensor, Tensor]:
    spectrum = torch.fft.rfftn(fit_for_fft(x), lengths, axes, norm)
    parts = like_input(torch.view_as_real(spectrum), x).unbind(-1)
    return parts[0], parts[1]


def inverse_real_fft(
    real: Tensor,
    imag: Tensor,
    axes: tuple[int, ...],
    lengths: tuple[int, ...] | None = None,
    norm: str = "backward",
    padding: tuple[int, ...] = (),
) -> Tensor:
    parts = fit_for_fft(torch.stack((real, imag), dim=-1))
    if padding:  # torch would pad the complex tensor, which ONNX cannot.
        parts = F.pad(parts, (0, 0, *padding))
    return like_input(torch.fft.irfftn(torch.view_as_complex(parts), lengths, axes, norm), real)


def fit_for_fft(x: Tensor) -> Tensor:
    """torch's transforms take neither 16 bits nor an empty batch."""
    if isinstance(x, Tensor) and x.size(0) == 0:
        x = torch.cat((x, x.new_zeros(1, *x.shape[1:])))
    return x.to(torch.promote_types(x.dtype, torch.float32))


def like_input(result: Tensor, x: Tensor) -> Tensor:
    """Undoes `fit_for_fft`."""
    return (result[:0] if isinstance(x, Tensor) and x.size(0) == 0 else result).to(x.dtype)
