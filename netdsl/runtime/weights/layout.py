"""What a model remembers of the checkpoint that it was loaded from, in order to give it back."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from netdsl.checkpoints.choosing import mapping_label
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.key_routes import Shape
from netdsl.checkpoints.weight_norm import NormPair
from netdsl.ir.key_rules import Rule
from netdsl.runtime.weights.reading import Checkpoint

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Layout(NamedTuple):
    #: The mapping's name, as `mapping=` takes it.
    mapping: str
    #: The stored tensors. A `weight_norm` pair stands here as the weight that it was folded into.
    shapes: dict[str, Shape]
    folds: Mapping[str, NormPair] = _NOTHING
    gains: Mapping[str, Shape] = _NOTHING
    #: The rules around the mapping's own, which took off the names of wrappers.
    before: tuple[Rule, ...] = ()
    after: tuple[Rule, ...] = ()
    #: Stored tensors that loading has rounded, which serve for as long as their weights are unchanged.
    originals: Mapping[str, Tensor] = _NOTHING
    #: Stored tensors that the mapping ignores, as they were.
    ignored: Mapping[str, Tensor] = _NOTHING
    #: The buffers that a module gave, but that its state dict does not have.
    unsaved: frozenset[str] = frozenset()


def layout_from(checkpoint: Checkpoint, fit: Fit) -> Layout:
    """With what the checkpoint's own module needs, besides the model's weights, to take them back."""
    layout, unsaved = layout_of(fit, checkpoint.originals), checkpoint.contents.optional
    # A family's checkpoints may hold whole other models, and so may a training script's file.
    is_whole = not fit.graph.config and not any(None in rule.targets for rule in layout.before + layout.after)
    keys = [key for key, route in fit.routes.items() if is_whole and not any(route.keys)]
    kept = {key: checkpoint.kept(key) for key in keys if key not in unsaved}
    return layout._replace(ignored={key: x for key, x in kept.items() if x is not None}, unsaved=unsaved)


def layout_of(fit: Fit, originals: Mapping[str, Tensor] = _NOTHING) -> Layout:
    own = fit.mapping.rules if fit.mapping else ()
    start = fit.rules.index(own[0]) if own else len(fit.rules)
    slices = {name for names in fit.routing.slices.values() for name in names}
    return Layout(
        mapping_label(fit.mapping),
        {key: shape for key, shape in fit.routing.shapes.items() if key not in slices},
        fit.folds,
        {key: fit.stored[pair.gain].shape for key, pair in fit.folds.items()},
        fit.rules[:start],
        fit.rules[start + len(own) :],
        originals,
    )
