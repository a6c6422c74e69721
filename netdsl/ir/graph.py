"""The whole network, with what the program declared about it."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from netdsl.diagnostics.source import Source
from netdsl.diagnostics.wording import listing
from netdsl.ir.config_entries import ConfigEntry
from netdsl.ir.key_rules import KeyMapping
from netdsl.ir.names import state_key
from netdsl.ir.nodes import Block, Value
from netdsl.ir.walking import layers_in, weights_in
from netdsl.operators.declaration import Weights
from netdsl.shapes.requirements import Requirement

if TYPE_CHECKING:
    from netdsl.operators.extern import Extern


class Init(NamedTuple):
    """A call of `torch.nn.init`, without the tensor."""

    function: str
    keywords: tuple[tuple[str, float | str], ...]


class Variant(NamedTuple):
    """The network for some of its optional inputs."""

    #: Whether each input that the program asked for is given, in the order of asking.
    #: Any other only goes to ports that can do without it, so the graph holds either way.
    given: Mapping[str, bool]
    graph: "Graph"


def describe_inputs(given: Mapping[str, bool]) -> str:
    return listing([f"`{name}` is {'given' if flag else 'None'}" for name, flag in given.items()])


class Graph(NamedTuple):
    """With several variants, this is the first, but its weights, count and settings are those of all."""

    source: Source
    root: Block
    #: The parameters and results of `root`, by name.
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    dtype: str
    #: The free dimensions, in the order of their declaration.
    free: tuple[str, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    parameter_count: int = 0
    #: These three go by state-dict key. A tied key maps to the key that owns its tensor.
    ties: Mapping[str, str] = MappingProxyType({})
    inits: Mapping[str, Init] = MappingProxyType({})
    #: A frozen buffer keeps its layer in eval mode.
    frozen: tuple[str, ...] = ()
    #: The value that each `param` took.
    params: Mapping[str, Any] = MappingProxyType({})
    #: The imported files, by absolute path.
    imports: Mapping[str, Source] = MappingProxyType({})
    #: How the keys of foreign checkpoints map to these, one entry for each `weights` declaration.
    mappings: tuple[KeyMapping, ...] = ()
    #: The inputs that may be None. They come last.
    optional: tuple[str, ...] = ()
    #: Empty unless the program tells several apart. In the first, all that it asked for are absent.
    variants: tuple[Variant, ...] = ()
    #: The blocks whose modules the caller supplies. Each is a shared member of `root`, and counts no weights.
    externs: "Mapping[str, Extern]" = MappingProxyType({})
    #: The entries of its `config` declaration, and the values that a config gave to params by them.
    config: tuple[ConfigEntry, ...] = ()
    configured: Mapping[str, Any] = MappingProxyType({})

    @property
    def graphs(self) -> list["Graph"]:
        """That of each variant."""
        return [variant.graph for variant in self.variants] or [self]

    @property
    def roots(self) -> list[Block]:
        return [graph.root for graph in self.graphs]

    @property
    def parameter_text(self) -> str:
        unknown = f" + unknown (extern {', '.join(self.externs)})" if self.externs else ""
        return f"{self.parameter_count:,}{unknown}"

    def weights(self) -> Weights:
        """The shape of every parameter by state-dict key, tied ones under each of their keys."""
        return reduce(or_, map(weights_in, self.roots))

    def buffers(self) -> Weights:
        layers = [layer for root in self.roots for layer in layers_in(root, repeats=False)]
        return {state_key(path, key): shape for path, layer in layers for key, shape in layer.buffers.items()}
