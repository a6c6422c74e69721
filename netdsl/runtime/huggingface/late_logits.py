"""The result of a training step that skipped positions: its logits are worked out only if read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from netdsl.runtime.training.budget import Snapshot


def replay_later(model: nn.Module, run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """What `run` would give now, with the same dropout, precision and mode."""
    kind, devices = device.type, [] if device.type == "cpu" else [device]
    generator: Any = torch.get_device_module(device)
    states = torch.get_rng_state(), [generator.get_rng_state(each) for each in devices]
    autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    snapshot, before = Snapshot(model.modules()), _sample_of_weights(model)

    def replay() -> Tensor:
        if not torch.equal(_sample_of_weights(model).nan_to_num(), before.nan_to_num()):
            raise RuntimeError(
                "with optimize=True the logits of a training step are worked out when they are first read, "
                "but the weights have changed since; read them before `optimizer.step()`"
            )
        with torch.random.fork_rng(devices, device_type=kind), torch.autocast(*autocast), snapshot:
            torch.set_rng_state(states[0])
            for each, state in zip(devices, states[1], strict=True):
                generator.set_rng_state(state, each)
            with torch.inference_mode(False), torch.enable_grad():
                return run()

    return replay


def _sample_of_weights(model: nn.Module) -> Tensor:
    """A fused optimiser does not count its changes in a tensor's version."""
    with torch.no_grad():
        return torch.cat([w.flatten()[:16] for w in model.parameters() if w.requires_grad])


def _completing(name: str) -> Callable[..., Any]:
    def method(self: "LateLogits", *args: Any) -> Any:
        if not (args and args[0] in ("loss", 0)):
            self.complete()
        elif name == "__getitem__":
            return self.loss
        return getattr(CausalLMOutputWithPast, name)(self, *args)

    return method


@dataclass(repr=False, eq=False)
class LateLogits(CausalLMOutputWithPast):
    """Any use but that of its loss completes it. So it always looks like the usual result."""

    def defer(self, logits: Callable[[], Tensor]) -> "LateLogits":
        vars(self)["_pending"] = logits
        return self

    def complete(self) -> None:
        if pending := vars(self).get("_pending"):
            self["logits"] = pending()
            del vars(self)["_pending"]

    def __getattribute__(self, name: str) -> Any:
        if name == "logits":
            self.complete()
        return super().__getattribute__(name)

    def __bool__(self) -> bool:
        return True

    __getitem__, __contains__, get = map(_completing, ("__getitem__", "__contains__", "get"))
    __iter__, __len__, __reduce__ = map(_completing, ("__iter__", "__len__", "__reduce__"))
    keys, values, items = map(_completing, ("keys", "values", "items"))
