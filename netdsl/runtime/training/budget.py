"""Meets a memory budget by running blocks again in the backward pass, with torch's checkpointing."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from netdsl.analysis.memory import Timeline, Training
from netdsl.analysis.packing import Plan
from netdsl.analysis.recomputing import choose_blocks
from netdsl.ir.graph import Graph
from netdsl.ir.names import state_key
from netdsl.ir.nodes import Call
from netdsl.runtime.training.packing import drops_out
from netdsl.shapes.dims import evaluate, product

#: A model's layers are patched by one thread at a time.
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


class Budget:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._graph, self._plan, self._steps = graph, plan, plan.found.steps
        self._timelines: dict[object, Timeline] = {}

    def blocks_to_recompute(
        self,
        limit: int,
        model: nn.Module,
        sizes: Mapping[str, int],
        device: torch.device,
        shares: Mapping[str, float] | None,
    ) -> list[Call]:
        """`shares` are those of `Run`, if the call is packed."""
        layers = dict(model.named_modules(remove_duplicate=False))
        frozen = frozenset(
            state_key(step.path, key)
            for step in self._steps
            if step.path in layers and not any(w.requires_grad for w in layers[step.path].parameters())
            for key in step.operation.weights
        )
        training = Training(
            optimize=True, autocast="bfloat16" if torch.is_autocast_enabled(device.type) else None
        )
        if (key := (frozen, training, shares is None)) not in self._timelines:
            self._timelines[key] = Timeline(
                self._graph, frozen, training, None if shares is None else self._plan
            )
        # The model may have been cast since it was built.
        item = max((w.element_size() for w in model.parameters()), default=4)
        scale = item / getattr(torch, self._graph.dtype).itemsize
        extra = {
            step.path: _adapter_bytes(layers[step.path]) * evaluate(product(step.inputs[0].shape[:-1]), sizes)
            for step in self._steps
            if step.path in layers and step.inputs
        }
        blocks, saved = choose_blocks(self._graph, self._timelines[key], limit / scale, sizes, shares, extra)
        if saved * scale > limit:
            message = "the memory budget is too small for this batch, even with every block recomputed"
            warnings.warn(message, stacklevel=5)
        return blocks


def _adapter_bytes(layer: nn.Module) -> int:
    """What LoRA saves for each position: its narrow result, and with dropout its input and a mask."""
    adapted: list[Any] = [part for part in layer.modules() if "lora_A" in part._modules]
    return sum(
        4 * down.out_features + (8 * down.in_features if drops_out(part) else 0)
        for part in adapted
        for down in part.lora_A.values()
    )


def recomputed_block(block: nn.Module, run: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    contexts = nullcontext(), Snapshot(block.modules())
    return checkpoint(partial(run, **keywords), *args, use_reentrant=False, context_fn=lambda: contexts)


class Snapshot:
    """In it, layers that run again have the mode, weights and running state that they had when it was made.

    By the backward pass, the caller may have called `eval`, and `functional_call` has taken its weights back.
    """

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._states = [
            (layer, layer.training, dict(layer._parameters), _copies(layer._buffers)) for layer in layers
        ]
        self._undo = ExitStack()

    def __enter__(self) -> None:
        for layer, training, weights, buffers in self._states:
            self._put(vars(layer), "training", training)
            for name, weight in weights.items():
                if _is_whole(weight, layer._parameters.get(name)):
                    self._put(layer._parameters, name, weight)
            for name, buffer in _copies(buffers).items():
                self._put(layer._buffers, name, buffer)

    def _put(self, table: dict[str, Any], name: str, value: object) -> None:
        if table[name] is not value:
            self._undo.callback(table.__setitem__, name, table[name])
            table[name] = value

    def __exit__(self, *error: object) -> None:
        self._undo.close()


def _copies(buffers: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items() if buffer is not None}


def _is_whole(weight: Tensor | None, current: Tensor | None) -> bool:
    """FSDP swaps shards and whole weights by itself."""
    if weight is None or current is None:
        return False
    return type(weight) in (Tensor, nn.Parameter) and weight.shape == current.shape


@contextmanager
def recomputing(model: nn.Module, blocks: Sequence[Call]) -> Iterator[None]:
    """For the model's own `forward`. A block's own hooks stay outside what runs twice."""
    with _LOCKS.setdefault(model, RLock()) if blocks else nullcontext():
        patched: dict[nn.Module, object] = {}
        for path in dict.fromkeys(block.path for block in blocks):
            with suppress(AttributeError):  # The caller has removed it.
                layer = model.get_submodule(path)
                patched.setdefault(layer, vars(layer).get("forward"))
                vars(layer)["forward"] = partial(recomputed_block, layer, layer.forward)
        try:
            yield
        finally:
            for layer, own in patched.items():
                del vars(layer)["forward"]
                vars(layer).update({"forward": own} if own else {})
