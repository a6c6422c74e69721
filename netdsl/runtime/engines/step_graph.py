"""A model's cached step as an OpenVINO model that keeps its keys and values from call to call.

The step is exported with a placeholder for each attention kernel. That is then replaced by the form that
OpenVINO fuses into one kernel, which appends to its cache in place.
"""

from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from netdsl.runtime.decoding import plain
from netdsl.runtime.decoding.shortcuts import ignores_key_order
from netdsl.runtime.engines.choosing import unusual_operators
from netdsl.runtime.engines.exactness import require_exact_kernels
from netdsl.runtime.engines.loading import Unsupported, load, refusals_of
from netdsl.runtime.engines.preparing import exporting, twin_of
from netdsl.runtime.engines.rewrites import merge_products
from netdsl.runtime.engines.sessions import read_with_openvino
from netdsl.runtime.exporting.formats import blaming, translate
from netdsl.runtime.origin import network_of
from netdsl.shapes.dims import Poly

_PLACEHOLDER = "CachedAttention"


class StepGraph(NamedTuple):
    """It takes the ids, their positions, which of them are wanted, the rows, and a mask for each window.

    It gives the logits and the alarm.
    """

    model: Any
    #: The names of the states, by the window of their layers. None stands for no window.
    states: Mapping[int | None, list[str]]


class _Attention(NamedTuple):
    window: int | None
    scale: float
    heads: int
    kv_heads: int
    widths: tuple[int, int]


class _TracingCache:
    length = count = 0
    longest = float("inf")
    last_only = False

    def __init__(self, positions: Tensor, is_padded: bool) -> None:
        self.given, self.batch = positions, positions.shape[0]
        self.padding = positions[:, :1] if is_padded else None
        self.layers: list[_Attention] = []

    def state(self) -> dict[Any, Any]:
        return {}

    def positions(self, device: torch.device) -> Tensor:
        return self.given

    def attend(self, kernel: Any, q: Tensor, k: Tensor, v: Tensor, **masks: None) -> Tensor:
        scale = q.shape[-1] ** -0.5 if kernel.scale is None else kernel.scale
        window, widths = getattr(kernel, "window", None), (k.shape[-1], v.shape[-1])
        self.layers.append(_Attention(window, scale, q.shape[1], k.shape[1], widths))
        return torch.onnx.ops.symbolic(
            f"netdsl::{_PLACEHOLDER}", (q, k, v), dtype=q.dtype, shape=(*q.shape[:3], v.shape[-1]), version=1
        )


class _Step(nn.Module):
    def __init__(self, model: nn.Module, layers: list[_Attention]) -> None:
        super().__init__()
        self.model, self.record = model, layers.extend

    def forward(self, ids: Tensor, positions: Tensor, wanted: Tensor) -> Tensor:
        cache, cuts = _TracingCache(positions, pads_prompts(self.model)), []

        def select_positions(x: Tensor, cache: Any, axis: int = 1) -> Tensor:
            cuts.append(axis)
            return x.index_select(axis, wanted)

        # The generated step can skip the head for all positions but the last. Guesses need several.
        step: Any = type(self.model)._step  # type: ignore[attr-defined]
        names = step.__globals__ | {"select_positions": select_positions}
        logits = FunctionType(step.__code__, names, argdefs=step.__defaults__)(self.model, ids, cache)
        self.record(cache.layers)
        return logits if cuts else select_positions(logits, cache)


def vocabulary_size(model: Any) -> int:
    """Takes one step in torch, and raises `Unsupported` unless an engine can take its place."""
    graph = network_of(model).graph
    batch = next(iter(graph.inputs.values())).shape[0]
    if not isinstance(batch, Poly) or any(batch.symbols & set(each.symbols) for each in graph.requirements):
        raise Unsupported("it does not take every size of batch")
    cache = model.new_cache()
    attend = cache.attend

    def checked(kernel: Any, *tensors: Tensor, **masks: Tensor | None) -> Any:
        has_mask = any(mask is not None for mask in masks.values())
        if has_mask or getattr(kernel, "cap", None) or not ignores_key_order(kernel):
            raise Unsupported("an attention layer has latents, a mask, a bias or a soft cap")
        return attend(kernel, *tensors)

    cache.attend = checked
    try:
        logits = model.step(torch.zeros(1, 2, dtype=torch.int64), cache)
    except (TypeError, ValueError) as error:
        raise Unsupported("a step takes more than ids") from error
    except (IndexError, RuntimeError) as error:
        raise Unsupported("it refuses the id 0, so an engine could not be checked") from error
    if {key for state in cache.states.values() for key in state} != {"past"}:
        raise Unsupported("the layers keep something else than keys and values")
    if not isinstance(logits, Tensor) or logits.shape[:-1] != (1, 2):
        raise Unsupported("a step gives something else than logits [B, T, vocab]")
    return logits.shape[-1]


def pads_prompts(model: Any) -> bool:
    """The other way to decode prompts of different lengths keeps all rows at one position."""
    return plain.decoding.decode_padded.__name__ in model.generate.__code__.co_names


def _rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As OpenVINO recognises it."""
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * torch.cat((cos, cos), -1) + torch.cat((-second, first), -1) * torch.cat((sin, sin), -1)


def step_graph(model: nn.Module) -> StepGraph:
    from netdsl.runtime.engines.alarms import add_alarm

    twin, layers = twin_of(model), list[_Attention]()
    for layer in twin.modules():
        if getattr(vars(layer).get("rotate"), "__name__", None) == plain.rotary.rotate_halves.__name__:
            vars(layer)["rotate"] = _rotate_halves
    ids, axes = torch.zeros(2, 3, dtype=torch.int64), {0: Dim("B"), 1: Dim("T")}
    with exporting(model, "a step of generate"):
        with blaming("with torch.export", twin):
            program = torch.export.export(
                _Step(twin, layers),
                (ids, ids.clone(), torch.arange(2)),
                dynamic_shapes=(axes, axes, {0: Dim("wanted")}),
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        onnx = translate(program, keep_weights=True).model
    if unusual := unusual_operators(onnx.graph) - {_PLACEHOLDER}:
        raise Unsupported(f"a step has {min(unusual)}, which is slow in OpenVINO")
    add_alarm(onnx.graph)
    _fix_reshapes(onnx.graph)
    require_exact_kernels(onnx.graph)
    _cut_out_placeholders(onnx.graph)
    with refusals_of("openvino"):
        graph = _with_cached_attention(read_with_openvino(onnx), layers)
        merge_products(graph.model)
    return graph


def for_one_token(step: Any) -> Any:
    """A copy of a step's model in which only the number of keys is free."""
    fixed = step.clone()
    masks = [[1, 1, 1, -1]] * (len(step.inputs) - 4)
    fixed.reshape(dict(enumerate([[1, 1], [1, 1], [1], [1], *masks])))
    return fixed


def _fix_reshapes(graph: Any) -> None:
    """A 0 copies a size. The engine then knows the number of heads, and computes no shapes for each token."""
    from onnxscript import ir

    for node in [node for node in graph if node.op_type == "Reshape"]:
        before, after = list(node.inputs[0].shape or ()), list(node.outputs[0].shape or ())
        free = [at for at, size in enumerate(after) if not isinstance(size, int)]
        if after and all(before[at : at + 1] == [after[at]] and after[at].value for at in free):
            sizes = [0 if at in free else size for at, size in enumerate(after)]
            graph.insert_before(node, constant := ir.node("Constant", [], {"value_ints": sizes}))
            node.replace_input_with(1, constant.outputs[0])
            node.attributes.pop("allowzero", None)


def _cut_out_placeholders(graph: Any) -> None:
    """Each one's queries, keys and values become outputs, and its result an input."""
    from onnxscript import ir

    for node in [node for node in graph if node.op_type == _PLACEHOLDER]:
        result = node.outputs[0]
        mixed = ir.Value(name=f"{result.name}.mixed", type=result.type, shape=result.shape)
        graph.inputs.append(mixed)
        graph.outputs.extend(node.inputs)
        ir.convenience.replace_all_uses_with(result, mixed)
        graph.remove(node, safe=True)


def _with_cached_attention(cut: Any, layers: list[_Attention]) -> StepGraph:
    openvino = load("openvino")
    op, parameters = openvino.opset13, cut.get_parameters()
    results = cut.get_results()
    rows = op.parameter([-1], np.int32)
    masks = {layer.window: op.parameter([-1, 1, -1, -1], np.float32) for layer in layers}
    states: dict[int | None, list[str]] = {window: [] for window in masks}
    sinks, batch = list[Any](), op.shape_of(rows)

    def with_past(new: Any, layer: _Attention, width: int) -> Any:
        info = openvino.op.util.VariableInfo()
        info.data_shape = openvino.PartialShape([-1, layer.kv_heads, -1, width])
        info.data_type, info.variable_id = openvino.Type.f32, f"past.{len(sinks)}"
        variable = openvino.op.util.Variable(info)
        empty = op.broadcast(np.float32(0), op.concat([batch, np.array([layer.kv_heads, 0, width])], 0))
        seen = op.concat([op.gather(op.read_value(empty, variable), rows, 0), new], 2)
        sinks.append(op.assign(seen, variable))
        states[layer.window].append(info.variable_id)
        if (group := layer.heads // layer.kv_heads) == 1:
            return seen
        copies = op.broadcast(
            op.unsqueeze(seen, 2), np.array([1, 1, group, 1, 1]), broadcast_spec="BIDIRECTIONAL"
        )
        return op.reshape(copies, np.array([0, layer.heads, -1, width]), special_zero=True)

    for at, (layer, placeholder) in enumerate(zip(layers, parameters[3:], strict=True)):
        q, *new = (result.input_value(0) for result in results[2 + 3 * at : 5 + 3 * at])
        k, v = (with_past(x, layer, width) for x, width in zip(new, layer.widths, strict=True))
        scale = op.constant(np.float32(layer.scale))
        placeholder.output(0).replace(
            op.scaled_dot_product_attention(q, k, v, masks[layer.window], scale).output(0)
        )
    model = openvino.Model(results[:2], sinks, [*parameters[:3], rows, *masks.values()])
    model.validate_nodes_and_infer_types()
    return StepGraph(model, states)
