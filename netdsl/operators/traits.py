"""What an operator may declare besides its shapes, weights and code.

Analyses ask through these functions, as in `traits.macs(operator, a)`. None means that the operator does not
say, and the caller must then report the answer as unknown.

A `@trait` is declared by a method of the same name and arguments, as in `def macs(self, a)`. The body here is
what follows without that method. To add a trait, add a function, and a check of it to `netdsl.testing`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from netdsl.operators.axes import Roles
from netdsl.operators.declaration import Memory, Operator
from netdsl.operators.lowering import Lowering, Port
from netdsl.operators.positions import Reads
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice
from netdsl.operators.stepping import mentions
from netdsl.shapes.dims import Dim, Shape

Question = TypeVar("Question", bound=Callable[..., object])


def trait(otherwise: Question) -> Question:
    name = otherwise.__name__

    def ask(operator: Operator, *arguments: object) -> object:
        method = getattr(operator, name, None)
        return otherwise(operator, *arguments) if method is None else method(*arguments)

    return cast(Question, ask)


@trait
def macs(operator: Operator, a: Args) -> Dim | None:
    """Multiply-adds of matrix products and convolutions, over the whole batch and without biases."""
    return None


@trait
def active_parameters(operator: Operator, a: Args) -> int | None:
    """How many parameters one token uses. Only an operator that skips some says so."""
    return None


@trait
def memory(operator: Operator, a: Args) -> Memory | None:
    if operator.returns_view:
        return Memory("nothing", view=True)
    return Memory(operator.keeps) if operator.keeps else None


@trait
def initial_value(operator: Operator, a: Args) -> Lowering | Port | None:
    """What a buffer that is a layer by itself starts as."""
    return None


@trait
def needs_checkpoint(operator: Operator, a: Args) -> bool:
    """Whether it is a buffer whose values the program does not give."""
    return False


@trait
def weight_roles(operator: Operator, a: Args) -> Roles | None:
    """The axes of the weights that run over heads or hidden features."""
    return None


@trait
def input_roles(operator: Operator, a: Args) -> Roles:
    """The same for the tensors that its module takes by keyword."""
    return {}


def mixes(operator: Operator, a: Args) -> tuple[int, ...] | None:
    """The axes of the inputs along which a position reads others, apart from what `cached` keeps."""
    return a.mixes if "mixes" in vars(a) and "mixes" not in operator.by_name else operator.mixes


@trait
def causal(operator: Operator, a: Args, time: Dim) -> bool | Advice | None:
    """Whether no position reads a later one, or the length, along the axes of size `time`.

    An `Advice` is a no, with the way to make it a yes. The caller checks that those axes stay whole.
    """
    mixed, values = mixes(operator, a), vars(a)
    if mixed is None:
        return None
    if mentions([values[name] for name in operator.by_name], time):
        return False
    inputs = [values[port.name] for port in operator.declared.inputs]
    ports = [port for value in inputs for port in ([value] if isinstance(value, Port) else value or ())]
    return all(port.shape[axis] != time for port in ports for axis in mixed)


@trait
def reads(operator: Operator, a: Args) -> Reads | None:
    """Which positions of its inputs it reads, in training too. None is any of them."""
    return None


@trait
def cached(operator: Operator, a: Args, time: Dim) -> Lowering | None:
    """What replaces `torch` in a causal layer that needs its position or the earlier positions.

    It has the same weights, and without a cache the same results; see `netdsl.operators.stepping`.
    """
    return None


@trait
def state_shapes(operator: Operator, a: Args) -> dict[str, Shape] | None:
    """The tensors that generation keeps from one token to the next. Only `cached` code can keep any."""
    return None if operator.declares("cached") else {}


@trait
def effective_arguments(operator: Operator, a: Args) -> dict[str, object]:
    """For comparing layers: one value for each argument with several spellings or a derived default."""
    return {}


def settings(operator: Operator, a: Args) -> dict[str, Any]:
    """Every argument's value, in its effective form."""
    return {name: vars(a)[name] for name in operator.by_name} | effective_arguments(operator, a)


@trait
def advise(operator: Operator, a: Args, axis: int, found: int, wanted: int) -> Advice | None:
    """How to make this layer give `wanted` on an axis where a later layer refuses `found`."""
    return None
