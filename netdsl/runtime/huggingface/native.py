"""An instance of the `transformers` class itself, over a model's weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from netdsl.runtime.exporting.sizes import tracing_sizes
from netdsl.runtime.huggingface.counterpart import Counterpart
from netdsl.runtime.huggingface.link import put, whole_key
from netdsl.runtime.huggingface.running import evaluating, their_names
from netdsl.runtime.inputs import example_inputs
from netdsl.runtime.saving.model_file import check_values
from netdsl.runtime.weights.gathering import Gathering
from netdsl.runtime.weights.layout import layout_of

#: How far two results may lie apart, as a share of the largest, in float32 or wider and in narrower types.
_TOLERANCES = 1e-3, 5e-2


def native_model(counterpart: Counterpart) -> Any:
    """It has the model's own parameters where it lays them out alike, and else copies."""
    native, fit = counterpart.new_skeleton(), counterpart.fit
    ours = counterpart.model.state_dict(keep_vars=True)
    makers = dict(Gathering(counterpart.model, layout_of(fit)).makers())
    sample = next(tensor for tensor in ours.values() if tensor.is_floating_point())
    trained = {whole_key(each.source) for each in fit.transfers if ours[each.key].requires_grad}
    for key, empty in native.state_dict(keep_vars=True).items():
        route = fit.routes.get(key)
        if route and route.only_renames and route.keys[0] and type(ours[route.keys[0]]) is type(empty):
            tensor = ours[route.keys[0]]
        elif key in makers or empty.is_meta:
            # What the model has no use for, such as a pooler that was left out, is zero.
            tensor = makers[key]() if key in makers else sample.new_zeros(empty.shape)
            is_trained = key in trained or key not in fit.routes
            tensor = nn.Parameter(tensor, is_trained) if isinstance(empty, nn.Parameter) else tensor
        else:
            continue
        put(native, key, tensor)
    for key, owner in native.all_tied_weights_keys.items():
        is_ours = any(fit.routes[owner].keys) if owner in fit.routes else True
        source, target = (owner, key) if is_ours else (key, owner)
        put(native, target, native.get_parameter(source))
    return native.to(sample.device).train(counterpart.model.training)


def differences(counterpart: Counterpart) -> list[str]:
    """Empty if the class computes what the model does."""
    return counterpart.differences() or ([] if counterpart.reference else list(_other_results(counterpart)))


def _other_results(counterpart: Counterpart) -> Iterator[str]:
    check_values(counterpart.model.state_dict())
    graph, model, native = counterpart.graph, counterpart.model, native_model(counterpart)
    device, dtype = native.device, getattr(torch, counterpart.dtype)
    with torch.random.fork_rng(devices=[]), evaluating(model), evaluating(native):
        torch.default_generator.manual_seed(0)
        tensors = example_inputs(counterpart.origin.network, tracing_sizes(graph) or {})
        inputs = dict(zip(graph.inputs, tensors, strict=False))
        names = their_names(graph, native.main_input_name)
        for name, tensor in inputs.items():
            if names[name].endswith("input_ids"):
                tensor.random_(native.get_input_embeddings().weight.shape[0])
            inputs[name] = tensor.to(device, dtype if tensor.is_floating_point() else None)
        ours, theirs = model(**inputs), native(**{names[name]: tensor for name, tensor in inputs.items()})[0]
    ours = next(iter(ours.values())) if isinstance(ours, dict) else ours
    if ours.shape != theirs.shape:
        yield f"its result is {list(theirs.shape)} where the model's is {list(ours.shape)}"
    elif not (gap := (ours - theirs).abs().max()) <= _TOLERANCES[dtype.itemsize < 4] * theirs.abs().max():
        yield f"with the same weights, its result for a random input is off by up to {gap:.2g}"
