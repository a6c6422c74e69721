"""The whole network, with what the program declared about it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from netdsl.diagnostics.source import Source
from netdsl.ir.key_rules import KeyMapping
from netdsl.ir.names import state_key
from netdsl.ir.nodes import Block, Value
from netdsl.ir.walking import layers_in, weights_in
from netdsl.operators.declaration import Weights
from netdsl.shapes.requirements import Requirement


class Init(NamedTuple):
    """A call of `torch.nn.init`, without the tensor."""

    function: str
    keywords: tuple[tuple[str, float | str], ...]


class Graph(NamedTuple):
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

    def weights(self) -> Weights:
        """The shape of every parameter by state-dict key, tied ones under each of their keys."""
        return weights_in(self.root)

    def buffers(self) -> Weights:
        layers = layers_in(self.root, repeats=False)
        return {state_key(path, key): shape for path, layer in layers for key, shape in layer.buffers.items()}
