"""The whole network, with what the program declared about it."""

from typing import Any, NamedTuple

from netdsl.diagnostics.source import Source
from netdsl.graph.nodes import Block, Tensor, layers_in
from netdsl.operators.declaration import Weights
from netdsl.shapes.requirements import Requirement


class Init(NamedTuple):
    """A call of `torch.nn.init`, without the tensor."""

    function: str
    keywords: tuple[tuple[str, float | str], ...]


class Graph(NamedTuple):
    source: Source
    root: Block
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    dtype: str
    #: The value that each `param` took.
    params: dict[str, Any]
    #: The free dimensions, in the order of their declaration.
    free: list[str]
    requirements: list[Requirement]
    parameter_count: int
    #: These three go by state-dict key. A tied key maps to the key that owns its tensor.
    ties: dict[str, str]
    inits: dict[str, Init]
    frozen: list[str]
    #: The imported files, by absolute path.
    imports: dict[str, Source]
    #: How the keys of foreign checkpoints map to these, one entry for each `weights` declaration.
    mappings: tuple[Any, ...] = ()

    def weights(self) -> Weights:
        """The shape of every parameter by state-dict key, tied ones under each of their keys."""
        return weights_in(self.root)

    def buffers(self) -> Weights:
        layers = layers_in(self.root, repeats=False)
        return {f"{path}.{key}": shape for path, layer in layers for key, shape in layer.buffers.items()}


def weights_in(block: Block, prefix: str = "") -> Weights:
    layers = layers_in(block, prefix, repeats=False)
    return {f"{path}.{key}": shape for path, layer in layers for key, shape in layer.weights.items()}
