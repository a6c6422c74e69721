"""Exports torch's recurrent kernels at any length. Left to itself, torch unrolls them and so fixes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._decomp import decomposition_table


class _Cell(NamedTuple):
    """A kernel's counterpart in ONNX."""

    operator: str
    #: Where torch keeps each gate, in the order in which ONNX wants them.
    gates: tuple[int, ...]
    attributes: dict[str, int]
    activation: str | None = None


_CELLS = {
    torch.ops.aten.lstm.input: _Cell("LSTM", (0, 3, 1, 2), {}),
    torch.ops.aten.gru.input: _Cell("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    torch.ops.aten.rnn_tanh.input: _Cell("RNN", (0,), {}, "Tanh"),
    torch.ops.aten.rnn_relu.input: _Cell("RNN", (0,), {}, "Relu"),
}


@contextmanager
def kernels_kept_whole() -> Iterator[None]:
    """A traced graph calls the kernels themselves. Tracing only needs their shapes, which this supplies."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    with ExitStack() as stack:
        for kernel in _CELLS:
            stack.enter_context(patch.dict(decomposition_table, {kernel: _shapes}))
            stack.enter_context(patch.dict(kernel.py_kernels, {composite: _shapes}))
            kernel._dispatch_cache.clear()
            stack.callback(kernel._dispatch_cache.clear)
        yield


def _shapes(x: Tensor, start: Tensor | Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, _ = settings
    states = [start] if isinstance(start, Tensor) else start
    out = x.new_empty(*x.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    return out, *(x.new_empty(state.shape) for state in states)


def onnx_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    """Each kernel needs one: without it the ONNX exporter would inline `_shapes`."""
    return {kernel: _translation(cell) for kernel, cell in _CELLS.items()}


def _translation(cell: _Cell) -> Callable[..., Any]:
    from onnxscript import opset18

    op: Any = opset18

    def translate(
        x: Any,
        start: Any,
        weights: Sequence[Any],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Any, ...]:
        states = start if isinstance(start, Sequence) else [start]
        directions, kinds, hidden = 1 + bidirectional, 4 if has_biases else 2, weights[1].shape[1]
        if len(weights) != layers * directions * kinds:
            raise NotImplementedError("ONNX has no LSTM with a projection")
        rows = op.Constant(value_ints=[gate * hidden + row for gate in cell.gates for row in range(hidden)])
        attributes = cell.attributes | (
            {"activations": [cell.activation] * directions} if cell.activation else {}
        )
        run = partial(
            getattr(op, cell.operator),
            hidden_size=hidden,
            direction="bidirectional" if bidirectional else "forward",
            **attributes,
        )
        x, ends = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, []
        for first in range(0, layers * directions, directions):
            own = weights[first * kinds : (first + directions) * kinds]
            w, r, *biases = (
                op.Concat(*(op.Unsqueeze(op.Gather(each, rows), [0]) for each in own[kind::kinds]), axis=0)
                for kind in range(kinds)
            )
            starts = [op.Slice(state, [first], [first + directions], [0]) for state in states]
            x, *end = run(x, w, r, op.Concat(*biases, axis=1) if biases else None, None, *starts)
            x = op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, directions * hidden])
            ends.append(end)
        x = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
        return x, *(op.Concat(*parts, axis=0) for parts in zip(*ends, strict=True))

    return translate
