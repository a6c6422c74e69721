"""The operator declaration: the one description that the checker, back end, docs and tests all read."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import GenericAlias, MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, cast, get_args

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, Argument, IntKind
from netdsl.operators.lowering import Lowering, Port, Target
from netdsl.operators.pattern import Pattern, parse_pattern
from netdsl.operators.record import Args, arguments_of
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Shape

Weights: TypeAlias = dict[str, Shape]
#: The key of a tensor that is a layer by itself. In the state dict it has just the layer's path.
OWN_KEY = ""
#: Which of a layer's own tensors autograd saves. "factors" is the inputs of a product: each is saved only if
#: another input, or a weight, needs a gradient.
Keeps: TypeAlias = Literal["inputs", "factors", "result", "both", "nothing"]


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from netdsl.operators.meanings import Kind, Passes

    Record = TypeVar("Record", bound=Args, default=Any)
else:
    from typing import TypeVar

    Record = TypeVar("Record")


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
    #: Of the elements `saved`, those that only its weights' gradients need.
    for_weights: Dim = 0
    #: Elements that its backward pass holds at once, if they can be the peak of a training step.
    backward: Dim = 0
    #: Under autocast, each product that reads the first input saves a copy of it.
    input_copies: int = 1
    #: With `optimize=True`, the elements in place of `saved`; and those if its positions are packed too.
    optimized: Dim | None = None
    packed: Dim | None = None
    #: With `optimize=True`, a layer that "takes" recipes saves no result of one that "gives" them.
    recipes: Literal["gives", "takes"] | None = None
    #: Of the elements `saved`, those that do not run over its heads or hidden features.
    unsplit: Dim = 0


class _RecordArguments:
    """A cached property that can also be read on the class, as in `(*Linear.arguments, Flag(...))`."""

    def __get__(self, operator: object, owner: type) -> tuple[Argument, ...]:
        arguments = arguments_of(_record_of(owner))
        if operator is not None:
            vars(operator)["arguments"] = arguments
        return arguments


def _record_of(declaration: type) -> type[Args]:
    """The record in `Operator[LinearArgs]`, wherever among the bases that is written."""
    for cls in declaration.__mro__:
        for base in vars(cls).get("__orig_bases__", ()):
            for record in get_args(base):
                if isinstance(record, type) and issubclass(record, Args):
                    return record
    return Args


class Operator(Generic[Record]):
    """Subclass this to declare an operator. A subclass that sets `identity` is registered.

    The docstring is the reference page: a one-line summary, then the formula and the parameter count.
    `Operator[LinearArgs]` takes its arguments from that record, and gives each method's `a` its type.
    Costs, memory and causality are optional; see `netdsl.operators.traits`.
    """

    if not TYPE_CHECKING:
        # Several times cheaper than that of `Generic`, and every declaration pays for it on import.
        __class_getitem__ = classmethod(GenericAlias)

    #: The name and version, such as `swiglu@1`.
    identity: str
    #: The port pattern; see `netdsl.operators.pattern`.
    ports: str
    #: By default, the fields of its record.
    arguments = cast("Sequence[Argument]", _RecordArguments())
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
    #: The optional ports that a layer which was built with them can also be called without, to give what
    #: one built without them would. An optional input that goes only to such ports makes no variant.
    omittable: tuple[str, ...] = ()
    #: For an operator that is written as notation and not called by name: `tensor + number`, `-tensor`.
    notation: str | None = None
    #: These two are all that most operators need to say of their `memory`.
    keeps: Keeps | None = None
    returns_view = False
    #: For generation: the axes of the inputs along which a position reads others, apart from earlier ones
    #: that `cached` keeps. () is elementwise, and None claims nothing. `solve` may set `a.mixes`.
    mixes: tuple[int, ...] | None = None
    #: For `netdsl.compile`: True if its code neither branches on a free size nor derives another from one.
    #: That goes without saying for a built-in elementwise operator.
    ignores_sizes = False
    #: True if the numbers that it is given only shape its result. Generation then lets them name the batch.
    takes_only_sizes = False
    #: False if only the shape of the input matters.
    reads_values = True
    #: For warnings: what its result holds, and which meanings of its input it keeps; see `meanings`.
    gives: "Kind | None" = None
    passes: "Passes | None" = None
    #: For `optimize=True`: classes to build in place of those that `torch` and `cached` name. Each takes the
    #: same arguments, has the same weights and gives the same values and gradients.
    optimized: Mapping[Target, Target] = MappingProxyType({})

    #: True if the layer is no module, but a parameter or buffer with the key `OWN_KEY`.
    is_tensor = False
    #: A call is for `second_form` if it passes this tensor, or an "equation", by name or after its input.
    second_form_with: str | None = None

    @property
    def second_form(self) -> "Operator":
        """A declaration of the same identity, with other ports and arguments."""
        raise NotImplementedError

    def pattern(self, a: Record) -> str:
        """The port pattern for these arguments. Every variant has the input ports of `ports`."""
        return self.ports

    def solve(self, a: Record, rules: Rules) -> None:
        """States what the pattern cannot, and computes the output dimensions that it leaves open.

        Set those as attributes (`a.OH = ...`). For an output `out[*]` set `a.out` to its shape, or for
        `*out[*]` to a list of shapes. `a.out_dtype` overrides the dtype of the results.
        """

    def weights(self, a: Record) -> Weights:
        """The parameters, by state-dict key. Use only arithmetic on dimensions: they may still be open."""
        return {}

    def buffers(self, a: Record) -> Weights:
        """The state-dict entries that are not parameters."""
        return {}

    def torch(self, a: Record) -> Lowering | Port:
        """The torch code for a solved layer; see `netdsl.operators.lowering`."""
        raise NotImplementedError(f"{self.identity} declares neither `torch` nor `block`")

    def declares(self, method: str) -> bool:
        return any(method in vars(cls) for cls in type(self).__mro__ if cls is not Operator)

    @cached_property
    def has_weights(self) -> bool:
        return bool(self.block) or self.declares("weights")

    @cached_property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("netdsl.ops.")

    @cached_property
    def record(self) -> type[Args]:
        return _record_of(type(self))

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
        """Where `block` and `torch` find their files: beside their class, or in the current folder."""
        declaring = next(cls for cls in type(self).__mro__ if "torch" in vars(cls) or vars(cls).get("block"))
        file = getattr(sys.modules.get(declaring.__module__), "__file__", None)
        return os.path.dirname(os.path.abspath(file)) if file else os.getcwd()

    @cached_property
    def declared(self) -> Pattern:
        return parse_pattern(self.ports)

    @cached_property
    def optional_ports(self) -> list[str]:
        return [port.name for port in self.declared.inputs if port.optional]

    @cached_property
    def by_name(self) -> dict[str, Argument]:
        return {argument.name: argument for argument in self.arguments if argument is not KEYWORD_ONLY}

    @cached_property
    def defaults(self) -> dict[str, object]:
        return {name: argument.default for name, argument in self.by_name.items()}

    @cached_property
    def inferable(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.default is INFERRED]

    @cached_property
    def widths(self) -> list[IntKind[Any]]:
        """The arguments that may be open at first, and must be ints in the end."""
        return [a for a in self.arguments if isinstance(a, IntKind) and a.symbolic and not a.runtime]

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
        named = [] if self.implicit_port else [port for port in self.declared.inputs if not port.optional]
        words = [f"*{port.name}" if port.variadic else port.name for port in named]
        words += map(str, self.positional)
        keywords = [f"{port}=None" for port in self.optional_ports]
        keywords += [str(a) for a in self.by_name.values() if a not in self.positional]
        if keywords and not any(word.startswith("*") for word in (*words, keywords[0])):
            words.append("*")
        words += keywords
        if most and len(words) > most:
            words[most:] = ["..."]
        return f"{self.name}({', '.join(words)})"


def linear_weights(name: str, inputs: Dim, outputs: Dim, bias: bool) -> Weights:
    """The parameters of an `nn.Linear` held as the attribute `name`, or of the layer itself if that is ""."""
    prefix = f"{name}." if name else ""
    return {f"{prefix}weight": (outputs, inputs)} | ({f"{prefix}bias": (outputs,)} if bias else {})
