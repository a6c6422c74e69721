"""The operator declaration: the one description that the checker, back end, docs and tests all read."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType, SimpleNamespace
from typing import Literal, NamedTuple, TypeAlias

from netdsl.operators.arguments import KEYWORD_ONLY, Argument
from netdsl.operators.lowering import Lowering, Port, Target
from netdsl.operators.pattern import Pattern, parse_pattern
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import mentions
from netdsl.shapes.dims import Dim, Shape

Weights: TypeAlias = dict[str, Shape]
#: Which of a layer's own tensors autograd saves. "factors" is the inputs of a product: each is saved only if
#: another input, or a weight, needs a gradient.
Keeps: TypeAlias = Literal["inputs", "factors", "result", "both", "nothing"]


class Memory(NamedTuple):
    """What one run of a layer does with memory, in eager torch on the CPU."""

    keeps: Keeps = "inputs"
    #: Elements that it saves for backward besides those that it `keeps`.
    saved: Dim = 0
    #: Elements that it holds at its peak without gradients, less those of its inputs and results.
    scratch: Dim = 0
    #: The same two in bytes, for masks and indices, whose dtype is not the result's.
    saved_bytes: Dim = 0
    scratch_bytes: Dim = 0
    #: The elements behind each result, if some results are expanded from fewer than their shapes say.
    stored: Shape = ()
    #: Whether the results share the first input's memory.
    view: bool | Literal["in_inference"] = False
    differentiable: bool = True


class Args(SimpleNamespace):
    """One layer's values, as attributes: its arguments, the names of its pattern, and its input ports.

    A port is a `Port`; an omitted optional one is None and a variadic one is a tuple. `between` holds the
    axes that `...` matched. `solve` may add attributes for the other methods to read: dimensions in them
    are resolved when the whole program is.
    """


class Operator:
    """Subclass this to declare an operator. A subclass that sets `identity` is registered.

    The docstring is the reference page: a one-line summary, then the formula and the parameter count.
    """

    #: The name and version, such as `swiglu@1`.
    identity: str
    #: The port pattern; see `netdsl.operators.pattern`.
    ports: str
    arguments: Sequence[Argument] = ()
    #: Whole programs that use the operator. The docs show their tables, and the tests run them.
    examples: Sequence[str] = ()
    #: "last" refuses features that are known not to be last, at rank 4 and up. "channels" warns if they are
    #: known not to be on axis 1. `solve` may set `a.works_on` to override it for one layer.
    works_on: Literal["last", "channels"] | None = None
    #: The axis on which the results have their features. By default they stay where the inputs have them,
    #: if the rank is the same. `solve` may set `a.features` to override it (None is unknown).
    features: int | None = None
    #: For a composite, `file.net:block` relative to the declaring file, in place of `weights`, `macs` and
    #: `torch`. The block's parameters are filled by name from the layer's `Args`, once shapes are solved.
    block: str | None = None
    #: For an operator that is written as notation and not called by name: `tensor + number`, `-tensor`.
    notation: str | None = None
    #: These two are all that most operators need to say of their `memory`.
    keeps: Keeps = "inputs"
    returns_view = False
    #: For generation: the axes of the inputs along which a position reads others, apart from earlier ones
    #: that `cached` keeps. () is elementwise, and None claims nothing. `solve` may set `a.mixes`.
    mixes: tuple[int, ...] | None = None
    #: For `netdsl.compile`: True if its code neither branches on a free size nor derives another from one.
    #: That goes without saying for a built-in elementwise operator.
    ignores_sizes = False
    #: False if only the shape of the input matters.
    reads_values = True
    #: For `optimize=True`: classes to build in place of those that `torch` and `cached` name. Each takes the
    #: same arguments, has the same weights and gives the same values and gradients.
    optimized: Mapping[Target, Target] = MappingProxyType({})

    def pattern(self, a: Args) -> str:
        """The port pattern for these arguments. Every variant has the input ports of `ports`."""
        return self.ports

    def solve(self, a: Args, rules: Rules) -> None:
        """States what the pattern cannot, and computes the output dimensions that it leaves open.

        Set those as attributes (`a.OH = ...`). For an output `out[*]` set `a.out` to its shape, or for
        `*out[*]` to a list of shapes. `a.out_dtype` overrides the dtype of the results.
        """

    def weights(self, a: Args) -> Weights:
        """The parameters, by state-dict key. Use only arithmetic on dimensions: they may still be open."""
        return {}

    def buffers(self, a: Args) -> Weights:
        """The state-dict entries that are not parameters."""
        return {}

    def macs(self, a: Args) -> Dim:
        """Multiply-adds of matrix products and convolutions, over the whole batch and without biases."""
        return 0

    def active_parameters(self, a: Args) -> int | None:
        """How many parameters one token uses, if not all of them."""
        return None

    def memory(self, a: Args) -> Memory:
        """What the estimates of activation memory need to know."""
        return Memory("nothing", view=True) if self.returns_view else Memory(self.keeps)

    def state_shapes(self, a: Args) -> dict[str, Shape]:
        """The tensors that generation must keep from one token to the next, once it has read the input."""
        return {}

    def torch(self, a: Args) -> Lowering | Port:
        """The torch code for a solved layer; see `netdsl.operators.lowering`."""
        raise NotImplementedError(f"{self.identity} declares neither `torch` nor `block`")

    def causal(self, a: Args, time: Dim) -> bool | Advice:
        """Whether no position reads a later one, or the length, along the axes of size `time`.

        An `Advice` is a no, with the way to make it a yes. The caller checks that those axes stay whole.
        """
        mixed = getattr(a, "mixes", self.mixes)
        if mixed is None or mentions([getattr(a, name) for name in self.by_name], time):
            return False
        values = [getattr(a, port.name) for port in self.declared.inputs]
        ports = [port for value in values for port in ([value] if isinstance(value, Port) else value or ())]
        return all(port.shape[axis] != time for port in ports for axis in mixed)

    def cached(self, a: Args, time: Dim) -> Lowering | None:
        """Replaces `torch` for a causal layer that needs its position or the earlier positions.

        It has the same weights, and without a cache the same results; see `netdsl.operators.stepping`.
        """
        return None

    def advise(self, a: Args, axis: int, found: int, wanted: int) -> Advice | None:
        """How to make this layer give `wanted` on an axis where a later layer refuses `found`."""
        return None

    @cached_property
    def name(self) -> str:
        return self.identity.partition("@")[0]

    @cached_property
    def version(self) -> int:
        return int(self.identity.partition("@")[2])

    @property
    def category(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @cached_property
    def folder(self) -> str:
        """Where the files that `block` and `torch` name are: beside the class that names them."""
        declaring = next(cls for cls in type(self).__mro__ if "torch" in vars(cls) or vars(cls).get("block"))
        return os.path.dirname(os.path.abspath(sys.modules[declaring.__module__].__file__ or ""))

    @cached_property
    def declared(self) -> Pattern:
        return parse_pattern(self.ports)

    @cached_property
    def by_name(self) -> dict[str, Argument]:
        return {argument.name: argument for argument in self.arguments if argument is not KEYWORD_ONLY}

    @cached_property
    def positional(self) -> Sequence[Argument]:
        return self.arguments[: [*self.arguments, KEYWORD_ONLY].index(KEYWORD_ONLY)]

    @cached_property
    def implicit_port(self) -> str | None:
        """The port that reads the current tensor when it is omitted. A join has none."""
        ports = [port for port in self.declared.inputs if not port.optional]
        return ports[0].name if len(ports) == 1 and not ports[0].variadic else None

    def signature(self, most: int | None = None) -> str:
        """`linear(out_features?, *, bias=True)`, with a join's ports in front, cut after `most` items."""
        ports = self.declared.inputs
        words = [
            f"{'*' * port.variadic}{port.name}" for port in ports if not (self.implicit_port or port.optional)
        ]
        keywords = [f"{port.name}=None" for port in ports if port.optional]
        keywords += [str(a) for a in self.by_name.values() if a not in self.positional]
        words += map(str, self.positional)
        words += ["*"] if keywords and not any(word[0] == "*" for word in (*words, keywords[0])) else []
        words += keywords
        return f"{self.name}({', '.join([*words[:most], '...'] if most and len(words) > most else words)})"


def linear_weights(name: str, inputs: Dim, outputs: Dim, bias: bool) -> Weights:
    """The parameters of an `nn.Linear` held as the attribute `name`, or of the layer itself if that is ""."""
    prefix = f"{name}." if name else ""
    return {f"{prefix}weight": (outputs, inputs)} | ({f"{prefix}bias": (outputs,)} if bias else {})
