import torch
from torch import Tensor


def real_fft(
    x: Tensor, axes: tuple[int, ...], lengths: tuple[int, ...] | None = None, norm: str = "backward"
) -> tuple[Tensor, Tensor]:
    spectrum = torch.fft.rfftn(fit_for_fft(x), lengths, axes, norm)
    parts = torch.view_as_real(spectrum)[: x.size(0) if 0 not in axes else None].to(x.dtype)
    return parts[..., 0], parts[..., 1]


def inverse_real_fft(
    real: Tensor,
    imag: Tensor,
    axes: tuple[int, ...],
    lengths: tuple[int, ...] | None = None,
    norm: str = "backward",
) -> Tensor:
    parts = fit_for_fft(torch.stack((real, imag), dim=-1))
    signal: Tensor = torch.fft.irfftn(torch.view_as_complex(parts), lengths, axes, norm)
    return signal[: real.size(0) if 0 not in axes else None].to(real.dtype)


def fit_for_fft(x: Tensor) -> Tensor:
    """torch's transforms take neither 16 bits nor an empty batch."""
    if isinstance(x, Tensor) and x.size(0) == 0:
        x = torch.cat((x, x.new_zeros(1, *x.shape[1:])))
    return x.to(torch.promote_types(x.dtype, torch.float32))
