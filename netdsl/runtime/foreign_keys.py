"""`to_checkpoint`, which must first find the keys that a model's weights go by elsewhere."""

from contextlib import suppress
from importlib.util import find_spec

from torch import Tensor, nn

from netdsl.checkpoints.choosing import Choices, find_fit
from netdsl.runtime.origin import origin_of
from netdsl.runtime.weights.gathering import Gathering
from netdsl.runtime.weights.layout import Layout, layout_from, layout_of
from netdsl.runtime.weights.reading import Checkpoint, WeightSource


def to_checkpoint(
    model: nn.Module, *, like: WeightSource | None = None, mapping: str | None = None
) -> dict[str, Tensor]:
    """A built model's state dict, in the keys and layout of its file's `weights` mapping.

    The keys are those of `like`, which is anything that `weights=` takes, or else of the checkpoint that the
    model was loaded from. As in `state_dict()`, tensors may share memory with the model.
    """
    layout = _layout(model, like, mapping)
    tensors = {key: make() for key, make in Gathering(model, layout).makers() if key not in layout.unsaved}
    return tensors | dict(layout.ignored)


def _layout(model: nn.Module, like: WeightSource | None, mapping: str | None) -> Layout:
    origin = origin_of(model)
    graph = origin.network.graph
    if like is not None:
        checkpoint, choices = Checkpoint(like, needs_values=False), Choices((), ("*",), mapping)
        return layout_from(checkpoint, find_fit(graph, origin.network.options, checkpoint.contents, choices))
    if origin.layout and mapping in (None, origin.layout.mapping):
        return origin.layout
    if graph.config and not mapping and find_spec("transformers") and find_spec("accelerate"):
        from netdsl.runtime.huggingface.counterpart import Counterpart

        with suppress(ValueError):
            if (fit := Counterpart(model).fit).mapping:
                return layout_of(fit)
    return Layout(mapping or "", {})
