"""Sets Inductor up for the CPU. Half of its first compilation goes into getting the C++ compiler ready."""

import contextlib
import threading
from functools import cache
from typing import Any

import torch

_EMPTY = 'extern "C" void kernel() {}'
_SKIP_PROBE = {"cpp.vec_isa_ok": True}


def for_the_cpu(options: dict[str, Any], is_training: bool) -> dict[str, Any]:
    """The options for `torch.compile`. Inductor's headers are precompiled while the model is being traced."""
    if options.get("backend", "inductor") != "inductor" or options.keys() & {"mode", "options", "disable"}:
        return options
    # Inductor builds a program to see whether the C++ compiler knows the processor's vector instructions.
    # Every compiler that it can use knows AVX2.
    is_known = torch.backends.cpu.get_cpu_capability() == "AVX2"
    _precompile_headers(is_known)
    # With AVX2, convolutions train more slowly channels-last, and each block would convert there and back.
    settings = _SKIP_PROBE | {"layout_optimization": not is_training}
    return options | {"options": settings} if is_known else options


@cache
def _precompile_headers(is_known: bool) -> None:
    """It uses private parts of torch. Whatever goes wrong here, the real compilation avoids or reports."""

    def compile_nothing() -> None:
        with contextlib.suppress(Exception), config.patch(settings):
            codecache.CppPythonBindingsCodeCache.load_pybinding_async([], _EMPTY, submit_fn=lambda work: None)

    settings = _SKIP_PROBE if is_known else {}
    with contextlib.suppress(Exception):
        from torch._inductor import codecache, config, cpu_vec_isa

        # This search is not safe in two threads at once, and its result is remembered.
        with config.patch(settings):
            cpu_vec_isa.pick_vec_isa()
        threading.Thread(target=compile_nothing, name="netdsl-precompile").start()
