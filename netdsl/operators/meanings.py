"""Traits for the mistakes that run: what a layer's numbers mean, and what it takes its inputs to mean.

`netdsl.analysis.mistakes` reads them. An operator that declares none is never warned of.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import FLOATS
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice
from netdsl.operators.traits import trait

#: "scores" come straight from weights. "bounded" is an activation with a floor or a ceiling, and "activated"
#: one with neither. "both directions" is a sequence on axis 1 that was also read backwards.
Kind: TypeAlias = Literal[
    "scores", "probabilities", "log-probabilities", "bounded", "activated", "both directions", "padding"
]
#: "logits" is for a loss, and "unsquashed" for a layer such as `softmax`, which has more uses.
Wanted: TypeAlias = Literal[
    "logits", "unsquashed", "log-probabilities", "probabilities", "last step", "first step", "kept"
]
#: How a layer's results come from its first input: "all" if it only moves or drops elements.
Passes: TypeAlias = Literal["all", "averaged", "scaled"]
_SURVIVORS: dict[Passes | None, tuple[Kind, ...]] = {
    "averaged": ("scores", "probabilities"),
    "scaled": ("scores",),
}


class Meaning(NamedTuple):
    kind: Kind
    #: The axis along which probabilities add up to 1, if there is one.
    axis: int | None = None


class Need(NamedTuple):
    port: Port
    wanted: Wanted
    #: The axis of the classes, if it has one.
    axis: int | None = None
    advice: Advice | None = None


class Mistake(NamedTuple):
    code: str
    message: str
    advice: Advice | str


@trait
def meaning(operator: Operator, a: Args) -> Meaning | None:
    """What the first result holds. Most operators that say so set `gives`."""
    if operator.gives:
        return Meaning(operator.gives)
    x = vars(a).get("x")
    is_layer = operator.is_built_in and operator.has_weights and isinstance(x, Port) and x.dtype in FLOATS
    return Meaning("scores") if is_layer else None


def preserves(operator: Operator, kind: Kind) -> bool:
    return operator.returns_view or operator.passes == "all" or kind in _SURVIVORS.get(operator.passes, ())


@trait
def needs(operator: Operator, a: Args) -> Iterable[Need]:
    return ()


@trait
def mistakes(operator: Operator, a: Args) -> Iterable[Mistake]:
    """What is suspect about this layer by itself, once all its widths are known."""
    return ()
