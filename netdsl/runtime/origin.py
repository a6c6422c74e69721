"""The way back from a built model to its network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from netdsl.checkpoints.config_origin import Pretrained
from netdsl.checkpoints.recipe import Recipe, Record, recipe_of, record_of
from netdsl.codegen.module import python_source
from netdsl.pickling import revive

if TYPE_CHECKING:
    from netdsl.network import Network
    from netdsl.runtime.weights.layout import Layout

_ATTRIBUTE = "_netdsl_origin"


class Origin:
    """What a model was built from. It is pickled as plain data, which is checked again only when needed."""

    #: The keys and shapes of the checkpoint that filled the model.
    layout: "Layout | None" = None
    #: That checkpoint's config and place, and the keys of its tensors that a mapping passed over.
    pretrained: Pretrained | None = None
    ignored: Sequence[str] = ()
    #: The bytes that a forward pass may save for the backward pass.
    memory_budget: int | None = None
    #: What `runtime.training` has worked out for this network. It is not pickled.
    training: Any = None

    def __init__(self, network: "Network | Record", *, generate: bool, optimize: bool) -> None:
        self.generate, self.optimize, self._network = generate, optimize, network

    @property
    def network(self) -> "Network":
        if isinstance(self._network, tuple):
            network: Network = revive("network", *self._network)
            self._network = network
        return self._network

    @network.setter
    def network(self, network: "Network") -> None:
        self._network = network

    @property
    def recipe(self) -> Recipe:
        return recipe_of(self.network.graph, self.network.options)

    def python_text(self) -> str:
        """The code that this release builds the model from."""
        graph, options = self.network.graph, self.network.options
        return python_source(
            graph, options, "Model", generate=self.generate, optimize=self.optimize, traceable=True
        )

    def attach_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        network = self._network
        record = network if isinstance(network, tuple) else record_of(network.graph, network.options)
        pretrained = self.pretrained and tuple(self.pretrained)
        return revive, ("origin", record, self.generate, self.optimize, pretrained, self.memory_budget)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled these attributes, and named this class and `Recipe`."""
        self.generate, self.optimize = state["generate"], state["optimize"]
        self._network = state["_made_from"]._asdict(), state["_plugin_modules"], state["_plugin_files"]

    def __deepcopy__(self, memo: object) -> "Origin":
        return self


def from_record(
    record: Record, generate: bool, optimize: bool, pretrained: Any = None, memory_budget: int | None = None
) -> Origin:
    origin = Origin(record, generate=generate, optimize=optimize)
    origin.pretrained = pretrained and Pretrained(*pretrained)
    origin.memory_budget = memory_budget
    return origin


def own_origin(model: nn.Module) -> Origin | None:
    return vars(model).get(_ATTRIBUTE)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile` and of data parallelism, which add no weights."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = getattr(model, "_orig_mod", None)
    return unwrapped(compiled) if isinstance(compiled, nn.Module) else model


def origin_of(model: nn.Module) -> Origin:
    origin = getattr(unwrapped(model), "__dict__", {}).get(_ATTRIBUTE)
    if not isinstance(origin, Origin):
        raise TypeError(
            f"this {type(model).__name__} is not a model that netdsl built; "
            "pass the whole of what `net.build()` or `netdsl.restore()` returned"
        )
    return origin


def network_of(model: nn.Module) -> "Network":
    """The network that a model, or a copy of it, was built from. Raises `TypeError` for any other module."""
    return origin_of(model).network
