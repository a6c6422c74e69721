"""Exports torch's recurrent kernels at any length. Left to itself, torch unrolls them and so fixes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table

from netdsl.runtime.exporting.patching import composed_of, replaced
from netdsl.runtime.hooks import is_customized

# In a source checkout, type checkers know `netdsl.ops` only by its folder.
if TYPE_CHECKING:
    from ops.impl.recurrent import run_to_lengths
else:
    from netdsl.ops.impl.recurrent import run_to_lengths

#: Enough to shut or open a gate fully, and within float16.
_SATURATING = 3e4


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
    with ExitStack() as stack:
        for kernel in _CELLS:
            stack.enter_context(replaced(decomposition_table, {kernel: _shapes}))
            stack.enter_context(composed_of(kernel, _shapes))
        yield


def _shapes(x: Tensor, start: Tensor | Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, _ = settings
    states = [start] if isinstance(start, Tensor) else start
    out = x.new_empty(*x.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    return out, *(x.new_empty(state.shape) for state in states)


@contextmanager
def without_packing(model: nn.Module) -> Iterator[None]:
    """A packed sequence has sizes that depend on the data, so the model's copy of that code is replaced."""
    names, code = type(model).forward.__globals__, run_to_lengths.__code__
    copies = [
        name
        for name, value in names.items()
        if isinstance(value, FunctionType)
        and (value.__code__.co_names, value.__code__.co_varnames) == (code.co_names, code.co_varnames)
    ]
    with replaced(names, dict.fromkeys(copies, _run_unpacked)):
        yield


def _run_unpacked(network: Any, x: Tensor, lengths: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Runs one layer and direction at a time, each forwards over rows whose padding is at the end."""
    if not isinstance(network, nn.RNNBase) or is_customized(network):
        raise NotImplementedError("a recurrent layer with a mask cannot be exported with a hook or a wrapper")
    steps, lengths = torch.arange(x.shape[1], device=x.device), lengths[:, None]
    is_token = (steps < lengths)[..., None]
    backwards = torch.where(is_token, (lengths - 1 - steps)[..., None], steps[:, None])
    directions, weights, ends = 1 + network.bidirectional, network.all_weights, list[Tensor]()
    for _ in range(network.num_layers):
        results = []
        for direction in range(directions):
            start = None if state is None else state.select(-2, len(ends))
            rows = x.gather(1, backwards.expand_as(x)) if direction else x
            out, cell = _run_layer(network, rows.where(is_token, 0), is_token, start, weights[len(ends)])
            last = out.gather(1, (lengths - 1)[..., None].expand(-1, 1, out.shape[2]))
            ends.append(last[:, 0] if cell is None else torch.cat((last, cell.transpose(0, 1)), dim=1))
            results.append(out.gather(1, backwards.expand_as(out)) if direction else out)
        x = torch.cat(results, dim=-1)
    return x, torch.stack(ends, dim=-2)


def _run_layer(
    network: nn.RNNBase, x: Tensor, is_token: Tensor, start: Tensor | None, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The results, and an LSTM's cell after the last token."""
    hidden, settings = network.hidden_size, (network.bias, 1, 0.0, False, False, True)
    zeros = x.new_zeros(1, x.shape[0], hidden)
    if network.mode != "LSTM":
        kernel = getattr(torch, network.mode.lower())
        return kernel(x, zeros if start is None else start[None], weights, *settings)[0], None
    # One more feature marks padding. It shuts the input gate and opens the forget gate, so the cell stays.
    gates = x.new_tensor([-_SATURATING, _SATURATING, 0, 0])[:, None].expand(-1, hidden).reshape(-1, 1)
    x, widened = torch.cat((x, (~is_token).to(x.dtype)), dim=-1), torch.cat((weights[0], gates), dim=1)
    starts = [zeros, zeros] if start is None else [start[None, :, 0], start[None, :, 1]]
    out, _, cell = torch.lstm(x, starts, [widened, *weights[1:]], *settings)
    return out, cell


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
