"""Flattens a model into one list of torch calls, which the passes then edit."""

from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any

from torch import fx, nn

from netdsl.runtime.hooks import is_customized, kind_of


class Program:
    """An fx graph whose module calls hold their modules, so that a pass can give each call its own."""

    def __init__(
        self, graph: fx.Graph, root: nn.Module, ranks: dict[str, int], plugins: Collection[str]
    ) -> None:
        self.graph, self.root, self.ranks, self.plugins = deepcopy(graph), root, ranks, plugins
        self.modules = {
            node: root.get_submodule(node.target) for node in self.graph.nodes if node.op == "call_module"
        }

    def module(self, node: Any, *kinds: type) -> Any:
        """The module that a node calls, if it is exactly of one of these classes and has no hooks."""
        module = self.modules.get(node) if isinstance(node, fx.Node) else None
        return (
            module if module is not None and kind_of(module) in kinds and not is_customized(module) else None
        )

    def constant(self, node: Any) -> Any:
        """The number or weight that an argument stands for, or None."""
        if isinstance(node, fx.Node):
            path, _, name = str(node.target).rpartition(".")
            return getattr(self.root.get_submodule(path), name) if node.op == "get_attr" else None
        return node if type(node) in (int, float) else None

    def replace(self, node: fx.Node, by: fx.Node) -> None:
        node.replace_all_uses_with(by)
        self.graph.erase_node(node)

    def call(self, module: nn.Module, *args: Any) -> fx.Node:
        """Adds a call of a module that the model did not have."""
        node = self.graph.create_node("call_module", type(module).__name__, args)
        self.modules[node] = module
        return node

    def is_foreign(self, node: fx.Node) -> bool:
        """Whether it calls a plugin, a hook or the user's layer, which may do anything with its inputs."""
        if node not in self.modules:
            return False
        known = ("torch.nn.", "netdsl.", type(self.root).__module__)
        return node.target in self.plugins or any(
            is_customized(module)
            or not type(module).__module__.startswith(known)
            or getattr(module, "inplace", False)
            for module in self.modules[node].modules()
        )

    def finished(self) -> Callable[..., Any]:
        """The function that runs it. It holds only what is still used."""
        held: dict[str, Any] = {}
        for node in list(self.graph.nodes):
            if node.op == "get_attr" and not node.users:
                self.graph.erase_node(node)
            elif node.op in ("call_module", "get_attr"):
                value = self.modules[node] if node.op == "call_module" else self.constant(node)
                node.target = f"{node.name}_layer"
                held[node.target] = value
        return fx.GraphModule(held, self.graph).forward


class _Tracer(fx.Tracer):
    # Otherwise what is computed from a buffer is a constant, which `to` and `load_state_dict` pass over.
    proxy_buffer_attributes = True

    def __init__(self, generated: str, plugins: Collection[str]) -> None:
        super().__init__()
        self.generated, self.plugins = generated, plugins

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        """Only code that netdsl wrote is opened. Its subclasses of torch's layers stay whole, as those do."""
        extends_torch = any(cls.__module__.startswith("torch.") for cls in type(module).__mro__[:-2])
        is_ours = type(module).__module__ == self.generated and path not in self.plugins
        return extends_torch or not is_ours or is_customized(module)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """The given `forward` would run the global hooks on proxies."""
        return super().call_module(module, module.forward, args, kwargs)


def trace(model: nn.Module, plugins: Collection[str]) -> fx.Graph | None:
    """None if the model as a whole has hooks, or holds code that cannot be followed."""
    if is_customized(model):
        return None
    try:
        return _Tracer(type(model).__module__, plugins).trace(model)
    except Exception:
        if not plugins:
            raise
        return None
