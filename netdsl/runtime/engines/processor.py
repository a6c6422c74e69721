"""The instructions that OpenVINO's kernels will use. oneDNN, its library, can be told to use fewer."""

import os

import torch


def is_x86() -> bool:
    return bool(torch.cpu.get_capabilities()["architecture"] == "x86_64")


def _cap() -> str:
    return (os.getenv("ONEDNN_MAX_CPU_ISA") or os.getenv("DNNL_MAX_CPU_ISA") or "").upper()


def is_capped_below_vnni() -> bool:
    return _cap() in ("SSE41", "AVX", "AVX2", "AVX512_CORE")


def has_avx512() -> bool:
    is_capped = _cap() == "AVX" or _cap().startswith(("SSE", "AVX2"))
    return bool(torch.cpu.get_capabilities().get("avx512_f")) and not is_capped


def has_vnni() -> bool:
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_vnni") or has.get("avx_vnni")) and not is_capped_below_vnni()
