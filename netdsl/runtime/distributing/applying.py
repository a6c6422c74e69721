"""`distribute`: checks a layout, and applies it in the order that torch's engines need."""

import hashlib
import os
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from netdsl.analysis.layouts import (
    PRECISIONS,
    Layout,
    Splits,
    chunked_heads,
    gathered_units,
    recomputable_blocks,
)
from netdsl.checkpoints.choosing import Choices
from netdsl.diagnostics.error import CheckError
from netdsl.ir.graph import Graph
from netdsl.ir.walking import layers_in
from netdsl.runtime.distributing import splitting
from netdsl.runtime.distributing.agreeing import require_same
from netdsl.runtime.distributing.local import replace_tensors, run_on_local_weights, wrap
from netdsl.runtime.distributing.shares import Values
from netdsl.runtime.distributing.skipping import allowing_skips
from netdsl.runtime.origin import origin_of, own_origin, unwrapped
from netdsl.runtime.training.budget import recomputed_block
from netdsl.runtime.weights.reading import WeightSource
from netdsl.runtime.whole_model import is_distributed


def distribute(
    model: nn.Module,
    layout: Layout | dict[str, Any] | None = None,
    *,
    data: int | None = None,
    tensor: int | None = None,
    shards: int | None = None,
    recompute: int | bool | None = None,
    precision: str | None = None,
    serve: bool | None = None,
    weights: WeightSource | None = None,
    skip: Iterable[str] = (),
    may_differ: Iterable[str] = (),
    mapping: str | None = None,
) -> nn.Module:
    """Lays a built model out over the current process group, in place. Every process calls it.

    The keywords up to `serve` are the fields of `Layout`, and override those of a `layout` from `plan`.
    By default `data` takes all the processes that `tensor` leaves, and the weights are sharded over them.
    A model on the meta device is initialised, or filled from `weights` as by `build`. Any other model gets
    the values of process 0.
    """
    inner = _built_model_in(model)
    graph = origin_of(inner).network.graph
    blocks, splits = recomputable_blocks(graph), Splits(graph)
    given = {"data": data, "tensor": tensor, "shards": shards, "recompute": recompute}
    layout = _resolved(layout, given | {"precision": precision, "serve": serve}, len(blocks))
    if refusal := splits.refusal(layout.tensor):
        raise CheckError([refusal])
    placements = splitting.split_axes(inner, splits, layout.tensor)
    values = Values(inner, weights, Choices.of(skip, may_differ, mapping, ()))
    # The collectives start here.
    device = _device()
    require_same(_facts(inner, layout, values))
    mesh = _mesh(layout, device)
    if layout.serve:
        model.requires_grad_(False).eval()
    for layer in inner.modules():
        if isinstance(layer, nn.RNNBase):
            # On a GPU this moves the weights to a buffer of cuDNN's, which FSDP would never fill again.
            wrap(layer, "flatten_parameters", lambda _: None)
    replace_tensors(inner, partial(_placeholder, mesh, placements, layout.uses_fsdp))
    if layout.tensor > 1:
        splitting.split_layers(inner, splits, mesh["tensor"])
    _lay_out(inner, blocks, layout, mesh)
    values.fill(device)
    splitting.draw_alike(inner, mesh, device)
    for name in ("generate", "step") if origin_of(inner).generate and layout.uses_fsdp else ():
        wrap(inner, name, _refuse_to_generate)
    return model


def _lay_out(model: nn.Module, blocks: list[str], layout: Layout, mesh: DeviceMesh) -> None:
    """From the inside out: plain weights for the layers' code, checkpointing, and FSDP."""
    origin = origin_of(model)
    graph, skips = origin.network.graph, origin.optimize and layout.tensor == 1
    heads = chunked_heads(graph) if origin.optimize else []
    units = _layers_at(model, gathered_units(graph, set(blocks), heads if skips else ()))
    kept = _stateful_layers(model, graph) if layout.precision else []
    may_run_again = blocks if origin.memory_budget is not None else blocks[: layout.recompute]
    with allowing_skips(model, blocks) if skips else nullcontext():
        # Beside split layers, a head that was taken for a plain one would be given DTensors.
        reruns = _layers_at(model, may_run_again if skips else [*may_run_again, *heads])
        run_on_local_weights(model, units, reruns, kept, layout.precision)
        for block in _layers_at(model, blocks[: layout.recompute]):
            wrap(block, "forward", partial(recomputed_block, block))
        if layout.uses_fsdp:
            _shard(model, units, kept, mesh, layout.precision)


def _built_model_in(model: nn.Module) -> nn.Module:
    """`peft` puts its own modules around it."""
    if not isinstance(model, nn.Module) or unwrapped(model) is not model:
        raise TypeError(
            "`distribute` takes what `net.build()` returned, before DDP or `torch.compile` wraps it"
        )
    if is_distributed(model) or any(isinstance(weight, DTensor) for weight in model.parameters()):
        raise ValueError("the model is distributed already")
    inner = next(filter(own_origin, model.modules()), model)
    inside = set(inner.parameters())
    if outside := [key for key, weight in model.named_parameters() if weight not in inside]:
        raise ValueError(f"`{outside[0]}` is outside the model that netdsl built; make its layer an `extern`")
    return inner


def _resolved(layout: Layout | dict[str, Any] | None, given: dict[str, Any], blocks: int) -> Layout:
    if not isinstance(layout, Layout | dict | None):
        raise TypeError(f"the layout must be one of `plan(...).layouts`, not a {type(layout).__name__}")
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("there is no process group: call `torch.distributed.init_process_group` first")
    fields: dict[str, Any] = layout._asdict() if isinstance(layout, Layout) else dict(layout or {})
    fields |= {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(fields.keys() - set(Layout._fields)):
        raise ValueError(f"a layout has no {unknown[0]!r}")
    for name in ("data", "tensor", "shards"):
        if type(size := fields.get(name, 1)) is not int or size < 1:
            raise ValueError(f"{name} must be an int from 1 up, not {size!r}")
    processes, tensor = dist.get_world_size(), fields.setdefault("tensor", 1)
    data = fields.setdefault("data", max(1, processes // tensor))
    if data * tensor != processes:
        raise ValueError(
            f"data={data} and tensor={tensor} take {data * tensor} processes, but the group has {processes}"
        )
    fields.setdefault("shards", 1 if fields.get("serve") else data)
    if data % fields["shards"]:
        raise ValueError(f"shards={fields['shards']} does not divide data={data}")
    recompute = fields.get("recompute", 0)
    if not isinstance(recompute, int) or (not 0 <= recompute <= blocks and recompute is not True):
        raise ValueError(f"recompute must be True or a number of blocks up to {blocks}, not {recompute!r}")
    if fields.get("precision") not in (None, *PRECISIONS):
        raise ValueError(f"precision is {' or '.join(PRECISIONS)}, not {fields['precision']!r}")
    if fields.get("serve") and (fields["shards"] > 1 or fields.get("precision")):
        raise ValueError("a model that serves has no shards or precision; build it with `dtype=` instead")
    return Layout(**fields)._replace(recompute=blocks if recompute is True else recompute)


def _facts(model: nn.Module, layout: Layout, values: Values) -> dict[str, object]:
    """What decides the collectives. Long lists are hashed, since each process gets those of all."""
    weights = [(key, x.shape, x.dtype, x.requires_grad) for key, x in model.named_parameters()]
    lists = {"model (its weights' names, shapes, dtypes and freezing)": weights, "weights=": values.sent_keys}
    hashes = {name: hashlib.sha256(repr(items).encode()).digest() for name, items in lists.items()}
    return {
        name: getattr(layout, name) for name in ("data", "tensor", "shards", "precision", "serve")
    } | hashes


def _device() -> torch.device:
    """The accelerator, if the group has a backend of its own for it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    if accelerator is None or backends.get(accelerator.type, "gloo") in ("gloo", "fake"):
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _mesh(layout: Layout, device: torch.device) -> DeviceMesh:
    """Neighbouring ranks, which share a node, split the layers. The next nearest share the shards."""
    sizes = {"replicas": layout.data // layout.shards, "shards": layout.shards, "tensor": layout.tensor}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shards"}
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _placeholder(mesh: DeviceMesh, axes: dict[Tensor, int], uses_fsdp: bool, old: Tensor) -> Tensor:
    """All weights become DTensors of one mesh, as the optimisers and `clip_grad_norm_` want."""
    if not isinstance(old, nn.Parameter):
        return old
    new = torch.empty(old.shape, dtype=old.dtype, device="meta")
    if uses_fsdp and not old.ndim:
        new = splitting.placed(new, mesh, None)  # FSDP takes no scalars.
    elif "tensor" in (mesh.mesh_dim_names or ()):
        new = splitting.placed(new, mesh["tensor"], axes.get(old))
    return nn.Parameter(new, old.requires_grad)


def _layers_at(model: nn.Module, paths: Iterable[str]) -> list[nn.Module]:
    layers = dict(model.named_modules(remove_duplicate=False))
    return list(dict.fromkeys(layers[path] for path in paths if path in layers))


def _stateful_layers(model: nn.Module, graph: Graph) -> list[nn.Module]:
    """Those with running statistics, which stay in the precision that those are kept in."""
    layers = (each for root in graph.roots for each in layers_in(root, repeats=False))
    declared = [path for path, layer in layers if layer.buffers and not layer.operator.is_tensor]
    externs = [x for x in _layers_at(model, graph.externs) if any(map(torch.is_floating_point, x.buffers()))]
    return [*_layers_at(model, declared), *externs]


def _shard(
    model: nn.Module,
    units: Collection[nn.Module],
    kept: list[nn.Module],
    mesh: DeviceMesh,
    precision: str | None,
) -> None:
    data = mesh[tuple(name for name in mesh.mesh_dim_names or () if name != "tensor")]
    dtype = getattr(torch, precision) if precision else None
    mixed = MixedPrecisionPolicy(dtype, torch.float32 if precision else None, cast_forward_inputs=False)
    scalars = {weight for weight in model.parameters() if not weight.ndim}
    for layer in dict.fromkeys([*kept, *units, model]):
        policy = MixedPrecisionPolicy() if layer in kept else mixed
        fully_shard(layer, mesh=data, mp_policy=policy, ignored_params=scalars)


def _refuse_to_generate(*_: Any, **__: Any) -> None:
    raise ValueError(
        "processes that train together would wait for each other's tokens; distribute with serve=True"
    )
