"""Changes to torch's tables and settings that last for one export."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental import _config as tracing_config
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


@contextmanager
def replaced(table: dict[Any, Any], entries: dict[Any, Any]) -> Iterator[None]:
    """`mock.patch.dict` would empty the table under other threads, and drop what was added meanwhile."""
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        table.update(before)
        for key in entries.keys() - before.keys():
            del table[key]


@contextmanager
def composed_of(kernel: Any, function: Callable[..., Any]) -> Iterator[None]:
    """The tracer records the kernel itself, and asks `function` for the shapes."""
    try:
        with replaced(kernel.py_kernels, {torch._C.DispatchKey.CompositeImplicitAutograd: function}):
            kernel._dispatch_cache.clear()
            yield
    finally:
        kernel._dispatch_cache.clear()


@contextmanager
def strides_left_open() -> Iterator[None]:
    """Or torch ties a program to whether a slice was contiguous, and `x[:, ::2]` takes only odd lengths."""
    with ExitStack() as stack:
        # torch's ONNX exporter traces with this setting too. The reshapes, being C++, do not heed it.
        stack.enter_context(tracing_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        for kernel in (aten.reshape.default, aten.flatten.using_ints, aten.contiguous.default):
            stack.enter_context(composed_of(kernel, partial(_on_a_copy, kernel)))
        stack.enter_context(_RecordingContiguous())
        yield


class _RecordingContiguous(TorchFunctionMode):
    """The method looks at the strides before it calls its kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (aten.contiguous.default if func is torch.Tensor.contiguous else func)(*args, **kwargs or {})


def _on_a_copy(kernel: Any, x: torch.Tensor, *settings: Any, **keywords: Any) -> Any:
    copy = x.clone(memory_format=torch.contiguous_format)
    return kernel._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, copy, *settings, **keywords)


def pooling_any_length() -> AbstractContextManager[None]:
    """torch's max pooling over one axis fixes its length. That over two does not."""

    def pool(
        x: torch.Tensor,
        size: Any,
        stride: Any = (),
        padding: Any = (0,),
        dilation: Any = (1,),
        ceil_mode: bool = False,
    ) -> Any:
        settings = [1, *size], [1, *(stride or size)], [0, *padding], [1, *dilation], ceil_mode
        return aten.max_pool2d(x.unsqueeze(-2), *settings).squeeze(-2)

    return composed_of(aten.max_pool1d.default, pool)


def quick_batch_norms() -> AbstractContextManager[None]:
    """torch finds a batch norm's shapes by running its formula on symbolic sizes."""
    norm = aten._native_batch_norm_legit_no_training.default
    formula = decomposition_table[norm]

    def shapes(x: torch.Tensor, *settings: Any) -> Any:
        # A compiler that is imported meanwhile copies the table, and later needs the values.
        if decomposition_table[norm] is not shapes:
            return formula(x, *settings)
        return torch.empty_like(x), x.new_empty(0), x.new_empty(0)

    return replaced(decomposition_table, {norm: shapes})
